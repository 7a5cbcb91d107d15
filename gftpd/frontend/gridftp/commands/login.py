"""Handlers for AUTH, ADAT, USER, PASS and QUIT."""

import base64

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gsi.context import GsiAcceptor, SecurityContext
from gftpd.auth.kerberos import KerberosAcceptor, is_kerberos_token
from gftpd.auth.namespace import ANONYMOUS
from gftpd.auth.tokens.scopes import Authorization
from gftpd.dsi import Identity
from gftpd.frontend.client_session import ClientSession
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.gridftp.channels import DataChannels
from gftpd.frontend.gridftp.control import MAX_LINE_BYTES
from gftpd.frontend.gridftp.session import CommandError, ControlSession
from gftpd.frontend.reactor_utils import run_in_thread
from gftpd.runtime.log import log
from gftpd.wire.control_codec import Reply

_DEFAULT_ACCOUNT_NAME = ":globus-mapping:"
_ANONYMOUS_NAMES = (ANONYMOUS, "ftp")


async def handle_auth(session: ControlSession, mechanism: str) -> Reply:
    if mechanism.strip().upper() != "GSSAPI":
        raise CommandError(504, "The only supported mechanism is GSSAPI.")
    if session.authenticated_client or session.connection.protection:
        raise CommandError(534, "This session is already authenticated.")
    session.security, session.expects_adat = None, True
    return Reply(334, "Using authentication type GSSAPI; ADAT must follow.")


async def handle_adat(session: ControlSession, argument: str) -> Reply:
    if not session.expects_adat:
        raise CommandError(503, "Send AUTH first.")
    try:
        token = base64.b64decode(argument.strip(), validate=True)
    except ValueError:
        raise CommandError(501, "The token is not base64.") from None
    try:
        security, output_token = await run_in_thread(
            _process_token, session.endpoint, session.security, token
        )
    except AuthenticationError as error:
        session.security, session.expects_adat = None, False
        raise _reject_login(session, error) from None
    session.security, session.expects_adat = security, not security.is_established
    reply_text = f"ADAT={base64.b64encode(output_token).decode()}"
    if not security.is_established:
        return Reply(335, reply_text)
    return Reply(235, reply_text if output_token else "GSSAPI authentication succeeded.")


def _process_token(
    endpoint: EndpointContext, security: SecurityContext | None, token: bytes
) -> tuple[SecurityContext, bytes]:
    """Pass `token` to `security`, or to a new acceptor. Return the context and its output token. Blocks."""
    security = security or _create_acceptor(endpoint, token)
    return security, security.step(token)


def _create_acceptor(endpoint: EndpointContext, first_token: bytes) -> SecurityContext:
    identity_mapper = endpoint.identity_mapper
    if not is_kerberos_token(first_token):
        return GsiAcceptor(
            identity_mapper.trust_store, identity_mapper.host_credential.get(), endpoint.delegation_keys
        )
    if identity_mapper.keytab is None:
        raise AuthenticationError("this server has no Kerberos keytab; use gsiftp:// with a certificate")
    return KerberosAcceptor(identity_mapper.keytab.get())


async def handle_user(session: ControlSession, name: str) -> Reply:
    if session.authenticated_client:
        raise CommandError(503, "This session is already logged in.")
    session.user_name, session.expects_adat = name.strip(), False
    return Reply(331, "Send any password.")


async def handle_pass(session: ControlSession, _password: str) -> Reply:
    name, session.user_name = session.user_name, None
    if name is None:
        raise CommandError(503, "Send USER first.")
    security = session.connection.protection
    try:
        authorization = await _authorize_login(session.endpoint, security, name)
    except AuthenticationError as error:
        raise _reject_login(session, error) from None
    identity = Identity(ANONYMOUS)
    if authorization:
        credential = security.delegated_pem if isinstance(security, GsiAcceptor) else None
        identity = Identity(authorization.user, authorization.subject, authorization.groups, credential)
    connection, session.authorization = session.connection, authorization
    session.authenticated_client = client = ClientSession(
        session.endpoint.pool, identity, connection.client_host
    )
    session.channels = DataChannels(session.endpoint, client, connection.local_host)
    session.options.is_data_authenticated = isinstance(security, GsiAcceptor)
    connection.max_line_bytes = MAX_LINE_BYTES
    log("login", result="ok", client=client.host, user=identity.user, subject=identity.subject or None)
    return Reply(230, f"User {identity.user} logged in.")


async def _authorize_login(
    endpoint: EndpointContext, security: SecurityContext | None, name: str
) -> Authorization | None:
    """Map the peer of `security` to the account `name`. Return None for an accepted anonymous login."""
    if isinstance(security, GsiAcceptor):
        account = None if name == _DEFAULT_ACCOUNT_NAME else name
        return await run_in_thread(endpoint.identity_mapper.map_peer, security.peer, account)
    if isinstance(security, KerberosAcceptor):
        # FTP clients send an anonymous user name by default.
        account = None if name == _DEFAULT_ACCOUNT_NAME or name.lower() in _ANONYMOUS_NAMES else name
        return await run_in_thread(
            endpoint.identity_mapper.map_principal, security.principal, security.expires, account
        )
    if name.lower() not in _ANONYMOUS_NAMES:
        raise AuthenticationError("password login is not supported; use gsiftp:// with a certificate")
    if not endpoint.namespace.has_any_grant(Identity(ANONYMOUS)):
        raise AuthenticationError("no export is open to anonymous users")
    return None


def _reject_login(session: ControlSession, error: AuthenticationError) -> CommandError:
    log("login", result="refused", client=session.connection.client_host, error=str(error))
    session.endpoint.tracker.statistics.count_login_failure(
        "gridftp", session.connection.client_host, str(error)
    )
    return CommandError(530, f"Login incorrect: {error}")


async def handle_quit(session: ControlSession, _argument: str) -> Reply:
    session.has_quit = True
    return Reply(221, "Goodbye.")
