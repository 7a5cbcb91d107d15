"""Maps an authenticated peer to its account and groups, and checks later that the mapping still holds."""

from collections.abc import Sequence

from cryptography import x509

from gftpd.auth.bans import BanFile
from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gridmap import AccountRules, GridMap
from gftpd.auth.kerberos import watch_keytab
from gftpd.auth.reloading_file import FileOpener, ReloadingFile
from gftpd.auth.tokens.scopes import Authorization
from gftpd.auth.x509.credentials import watch_credential
from gftpd.auth.x509.trust_store import Peer, TrustStore
from gftpd.auth.x509.voms import VomsVerifier
from gftpd.config.load import wrap_config_errors
from gftpd.config.security import SecuritySection
from gftpd.runtime.log import log

_MAX_REPORTED_LINES = 10


class IdentityMapper:
    """Maps certificates and Kerberos principals to accounts.

    It reloads its files when they change, so every method may block: do not call one on the reactor.
    """

    def __init__(self, settings: SecuritySection, opener: FileOpener) -> None:
        self.trust_store = TrustStore(settings.ca_dir)
        self.host_credential = watch_credential(settings.host_cert, settings.host_key, opener)
        self.gridmap = ReloadingFile([settings.gridmap], GridMap, opener)
        with wrap_config_errors("security.host_cert, security.host_key", OSError, AuthenticationError):
            self.trust_store.get_context(self.host_credential.get())
        with wrap_config_errors("security.gridmap", OSError):
            self.gridmap.get()
        self.ban_file = BanFile(settings.ban_file, opener)
        self._voms = VomsVerifier(self.trust_store, settings.voms_dir)
        self.keytab = watch_keytab(settings.keytab, opener)
        self._logged_gridmap: GridMap | None = None

    def map_peer(self, peer: Peer, requested_account: str | None = None) -> Authorization:
        """Return the account and VOMS groups of `peer`. A VO member may have groups and no account."""
        attributes = self._voms.verify_attributes(peer)
        account = ""
        groups = attributes.groups
        if requested_account or not groups or self._load_gridmap().get_accounts(peer.subject, groups):
            try:
                account = self._select_account(peer.subject, requested_account, groups)
            except AuthenticationError as error:
                raise AuthenticationError("; ".join([str(error), *attributes.ignored_reasons])) from None
        authorization = Authorization(
            peer.subject,
            min(peer.expires, attributes.expires),
            account,
            groups,
            certificates=(*peer.certificate_ids, *attributes.signer_certificate_ids),
            voms_servers=attributes.servers,
        )
        self.ban_file.get_bans().check_authorization(authorization)
        return authorization

    def map_der_chain(self, der_chain: Sequence[bytes]) -> Authorization:
        """Call `map_peer` for a certificate chain that a data node has verified."""
        return self.map_peer(Peer.from_chain([x509.load_der_x509_certificate(der) for der in der_chain]))

    def map_principal(self, principal: str, expires: float, requested_account: str | None) -> Authorization:
        """Return the account of a Kerberos `principal` whose ticket ends at the Unix time `expires`."""
        authorization = Authorization(principal, expires, self._select_account(principal, requested_account))
        self.ban_file.get_bans().check_authorization(authorization)
        return authorization

    def revalidate_authorization(self, authorization: Authorization) -> None:
        """Raise AuthenticationError if `authorization` is expired, banned, revoked or unmapped."""
        authorization.check_expiry()
        self.ban_file.get_bans().check_authorization(authorization)
        self.trust_store.check_certificate_ids(authorization.certificates)
        self._voms.check_servers(authorization.voms_servers)
        if authorization.user:
            self._select_account(authorization.subject, authorization.user, authorization.groups)

    def get_account_rules(self) -> AccountRules:
        """Return the group and token lines of the grid-mapfile, or none while it cannot be read."""
        try:
            return self._load_gridmap().rules
        except AuthenticationError:
            return AccountRules()

    def find_problems(self) -> list[str]:
        """Return a message for each fault in the ban file and the grid-mapfile, which starts with its key."""
        self.ban_file.get_bans()
        problems = [self.ban_file.problem] if self.ban_file.problem else []
        try:
            errors = self._load_gridmap().errors
        except AuthenticationError as error:
            errors = [str(error)]
        return problems + [f"security.gridmap: {error}" for error in _truncate_messages(errors)]

    def _select_account(self, subject: str, requested_account: str | None, groups: Sequence[str] = ()) -> str:
        """Return `requested_account` if `subject` is mapped to it, or by default its first account."""
        accounts = self._load_gridmap().get_accounts(subject, groups)
        if not accounts:
            raise AuthenticationError(f"{subject} is not mapped to an account")
        if requested_account and requested_account not in accounts:
            raise AuthenticationError(f"{subject} is not mapped to the requested account")
        return requested_account or accounts[0]

    def _load_gridmap(self) -> GridMap:
        """Return the current grid-mapfile, and log the faulty lines of each version once."""
        try:
            gridmap = self.gridmap.get()
        except OSError as error:
            raise AuthenticationError(f"the server cannot read its grid-mapfile: {error.strerror}") from None
        if gridmap is not self._logged_gridmap:
            self._logged_gridmap = gridmap
            for message in _truncate_messages(gridmap.errors) + _truncate_messages(gridmap.warnings):
                log("gridmap", error=f"security.gridmap: {message}")
        return gridmap


def _truncate_messages(messages: list[str]) -> list[str]:
    omitted_count = len(messages) - _MAX_REPORTED_LINES
    if omitted_count <= 0:
        return messages
    return [*messages[:_MAX_REPORTED_LINES], f"`gftpd check` lists {omitted_count} more lines"]
