"""One logged-in FTP session: authentication, settings and command pipelining."""

import binascii
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gsi.context import GsiInitiator
from gftpd.auth.x509.credentials import Credential
from gftpd.client.channel_cache import ChannelCache
from gftpd.client.control import ControlChannel, encode_token
from gftpd.client.credentials import CredentialLoader
from gftpd.client.errors import LoginError, make_reply_error, wrap_parse_errors
from gftpd.net.connection import StallTimeoutError
from gftpd.wire.control_codec import Reply
from gftpd.wire.reply_parser import get_reply_text

PIPELINE_DEPTH = 64
_OPTIONAL_COMMANDS = (
    "OPTS CKSM Markers=5;",
    "TREV perf 1",
    "OPTS MLST Type;Size;Modify;UNIX.mode;Unique;X.version;",
)
"""Commands that request progress markers and the MLSx facts that the client reads. Errors are ignored."""


class FtpSession:
    def __init__(self, control: ControlChannel) -> None:
        self.control, self.server = control, control.server
        self.credential: Credential | None = None
        self.features: set[str] = set()
        self.is_gftpd = False
        """Whether the server is gftpd, which stages uploads and verifies SCKS before it publishes them."""
        self.channel_cache = ChannelCache()
        self._settings = {"MODE": "S", "PROT": "C", "DCAU": "N"}

    @property
    def is_gridftp(self) -> bool:
        return "PARALLEL" in self.features

    @property
    def can_authenticate_data(self) -> bool:
        return self.credential is not None and "DCAU" in self.features

    @property
    def is_usable(self) -> bool:
        """Whether an idle session can be reused. Data channels need a proxy that has not expired."""
        return self.control.is_idle() and not (self.credential and self.credential.expires < time.time())

    def close(self, cleanly: bool = True) -> None:
        self.channel_cache.close(cleanly)
        if cleanly:
            self.control.connection.close()
        else:
            self.control.connection.close_with_reset()

    def log_in(self, credentials: CredentialLoader, credential: Credential | None) -> None:
        self.check_reply(self._receive_final_reply())
        user, password = "anonymous", "gftpd@"
        if credential:
            self._authenticate_with_gsi(credentials, credential)
            user, password = ":globus-mapping:", "dummy"
        [reply] = self.run_commands([f"USER {self.server.user or user}"])
        if 300 <= reply.code < 400:
            [reply] = self.run_commands([f"PASS {self.server.password or password}"])
        self._check_login_reply(reply)
        type_reply, features, version, *_ = self.run_commands(
            ["TYPE I", "FEAT", "SITE VERSION", *_OPTIONAL_COMMANDS]
        )
        self.check_reply(type_reply)
        self.features = {line.strip().partition(" ")[0].upper() for line in features.body}
        self.is_gftpd = version.text.startswith("gftpd ")
        if self.can_authenticate_data:
            self._settings["DCAU"] = "A"

    def run_command(self, command: str) -> Reply:
        return self.check_reply(self.run_commands([command])[0])

    def run_commands(self, commands: Iterable[str]) -> list[Reply]:
        """Return the final reply to each of `commands`, including error replies."""
        return list(self.run_pipeline([command] for command in commands))

    def check_reply(self, reply: Reply) -> Reply:
        if reply.code >= 400:
            raise make_reply_error(reply, self.server)
        return reply

    def apply_settings(self, settings: dict[str, str]) -> None:
        """Send those of `settings` (verb to argument) that differ from the session's current values."""
        changes = {verb: value for verb, value in settings.items() if self._settings.get(verb) != value}
        for reply in self.run_commands(f"{verb} {value}" for verb, value in changes.items()):
            self.check_reply(reply)
        self._settings |= changes

    def run_pipeline(
        self,
        requests: Iterable[Sequence[str]],
        depth: int = PIPELINE_DEPTH,
        on_marker: Callable[[Reply], None] = lambda _: None,
        is_timeout_suspended: Callable[[], bool] = lambda: False,
    ) -> Iterator[Reply]:
        """Keep up to `depth` requests in flight, and yield the last reply or first error reply of each.

        After an error reply to any command but the last of its request, the session must be closed.
        """
        unsent, sent = deque(requests), deque[Sequence[str]]()
        while unsent or sent:
            if len(sent) <= depth // 2:
                next_requests = [unsent.popleft() for _ in range(min(depth - len(sent), len(unsent)))]
                self.control.send(command for request in next_requests for command in request)
                sent += next_requests
            for _ in sent.popleft():
                if (reply := self._receive_final_reply(on_marker, is_timeout_suspended)).code >= 400:
                    break
            yield reply

    def _receive_final_reply(
        self,
        on_marker: Callable[[Reply], None] = lambda _: None,
        is_timeout_suspended: Callable[[], bool] = lambda: False,
    ) -> Reply:
        while True:
            ignore_timeout = is_timeout_suspended()
            try:
                reply = self.control.receive_reply()
            except StallTimeoutError:
                if ignore_timeout:
                    continue
                raise
            if reply.code >= 200:
                return reply
            on_marker(reply)
            self.control.connection.check_cancelled()

    def _authenticate_with_gsi(self, credentials: CredentialLoader, credential: Credential) -> None:
        [reply] = self.run_commands(["AUTH GSSAPI"])
        if reply.code >= 500:
            raise LoginError(f"{self.server} does not offer GSI: {get_reply_text(reply)[:200]}; try ftp://")
        self.check_reply(reply)
        self.credential, token = credential, b""
        try:
            context = GsiInitiator(credentials.trust_store, credential, self.server.host)
            while not context.is_established:
                [reply] = self.run_commands([f"ADAT {encode_token(context.step(token)).decode()}"])
                self._check_login_reply(reply)
                with wrap_parse_errors(self.server):
                    token = binascii.a2b_base64(reply.text.partition("ADAT=")[2])
                if not (token or context.is_established):
                    raise AuthenticationError("the server ended the security exchange early")
        except AuthenticationError as error:
            hint = _get_trust_hint(str(error), credentials.ca_dir)
            raise LoginError(f"cannot trust {self.server}: {error}; {hint}") from None
        self.control.protection = context

    def _check_login_reply(self, reply: Reply) -> None:
        if reply.code >= 500:
            identity = self.credential.subject if self.credential else self.server.user or "anonymous"
            cause = get_reply_text(reply)[:500].rstrip(".")
            raise LoginError(
                f"{self.server} rejected the login: {cause}; ask its operator to admit {identity}"
            )
        self.check_reply(reply)


def _get_trust_hint(cause: str, ca_dir: str) -> str:
    if "unknown CA" in cause:
        return f"add that CA to {ca_dir}, or set X509_CERT_DIR"
    if "not for the host" in cause:
        return "use the host name that is in its certificate"
    return f"check this host's clock and the files in {ca_dir}, or tell the server's operator"
