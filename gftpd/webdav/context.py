"""State that all HTTPS requests of a node share."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.revalidation import REVALIDATION_TIMEOUT_MESSAGE, REVALIDATION_TIMEOUT_SECONDS
from gftpd.auth.tokens.macaroons import MacaroonIssuer, is_macaroon
from gftpd.auth.tokens.scopes import Authorization
from gftpd.auth.tokens.verifier import TokenVerifier
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.ipc.messages import MapIdentity, SetTokenRules, StartHttps
from gftpd.storage.context import StorageContext
from gftpd.webdav.revalidation import RequestRevalidator
from gftpd.webdav.tpc.connection_pool import HttpConnectionPool
from gftpd.webdav.transfer_reporter import TransferReporter


@dataclass
class HttpsContext:
    storage: StorageContext
    reporter: TransferReporter
    trust: TrustStore

    def __post_init__(self) -> None:
        self.connection_pool = HttpConnectionPool(self.trust)
        self._issuers: object = None
        self.token_rules = SetTokenRules()
        self.revalidator = RequestRevalidator(self.revalidate_authorization)

    def apply_settings(self, message: StartHttps, credential: Callable[[], Credential]) -> None:
        self.settings, self.allow_local_peers = message.settings, message.allow_local_peers
        self.credential, self.reporter.needs_admission = credential, message.needs_admission
        self.load_balancers = message.load_balancers
        self.macaroons = MacaroonIssuer(message.macaroon_secret)
        if self._issuers != message.settings.issuers:  # a new verifier starts without keys
            self._issuers = message.settings.issuers
            self.tokens = TokenVerifier(message.settings.issuers, self.trust.ca_dir)
        self.revalidator.start()

    def verify_token(self, token: str) -> Authorization:
        """Return the content of a JWT or a macaroon, or raise AuthenticationError. Blocks.

        The result grants access only after `revalidate_authorization`, which applies the bans.
        """
        if is_macaroon(token):
            return self.macaroons.verify(token)
        return self.tokens.verify(token, self.token_rules.accounts)

    def revalidate_authorization(self, authorization: Authorization) -> None:
        """Raise AuthenticationError if `authorization` is expired, banned, revoked or unmapped. Blocks."""
        if authorization.is_from_jwt:
            self.token_rules.bans.check_authorization(authorization)
            self.tokens.revalidate_authorization(authorization, self.token_rules.accounts)
            return
        deadline = time.monotonic() + REVALIDATION_TIMEOUT_SECONDS

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise AuthenticationError(REVALIDATION_TIMEOUT_MESSAGE)

        response = self.storage.frontend.send_request(
            MapIdentity(authorization=replace(authorization, scopes=())), check_deadline
        )
        if response.authorization is None:
            raise AuthenticationError(response.message)
