"""Handlers for PORT, PASV and their extended and striped forms."""

from collections.abc import Awaitable, Callable
from functools import partial

from gftpd.auth.namespace import ANONYMOUS
from gftpd.auth.peer_policy import get_data_peer_rejection_reason
from gftpd.frontend.gridftp.commands.arguments import parse_argument
from gftpd.frontend.gridftp.session import CommandError, ControlSession
from gftpd.wire.addresses import parse_address
from gftpd.wire.control_codec import Reply


async def handle_port(session: ControlSession, argument: str) -> Reply:
    return await _enter_active_mode(session, [argument.strip()])


async def handle_spor(session: ControlSession, argument: str) -> Reply:
    return await _enter_active_mode(session, argument.split())


async def _enter_active_mode(session: ControlSession, address_texts: list[str]) -> Reply:
    config, client = session.endpoint.config, session.client
    session.channels.close()
    if not 0 < len(address_texts) <= config.limits.streams:
        raise CommandError(501, f"Expected from 1 to {config.limits.streams} addresses.")
    addresses = [parse_argument(parse_address, text) for text in address_texts]
    is_anonymous = client.identity.user == ANONYMOUS
    for address in addresses:
        if reason := get_data_peer_rejection_reason(
            address, client.host, is_anonymous, config.security.allow_local_peers
        ):
            raise CommandError(504, f"Permission denied: {reason}.")
    session.options.is_passive_delayed = False  # as the Globus client assumes
    await session.channels.connect(addresses)
    return Reply(200, "Port command successful.")


async def handle_pasv(session: ControlSession, _argument: str) -> Reply:
    async def open_listener(is_delayed: bool) -> Reply:
        [stripe] = await session.channels.open_listeners(1)
        if stripe.address.is_ipv6:
            session.channels.close()
            raise CommandError(425, "PASV cannot name an IPv6 address; use EPSV.")
        return Reply(127 if is_delayed else 227, f"Entering Passive Mode ({stripe.address.format_classic()})")

    return await _enter_passive_mode(session, open_listener)


async def handle_epsv(session: ControlSession, argument: str) -> Reply:
    family = argument.strip().upper()
    local_family = "2" if ":" in session.connection.local_host else "1"
    if family not in ("", "ALL", local_family):
        raise CommandError(522, f"Network protocol not supported, use ({local_family})")

    async def open_listener(is_delayed: bool) -> Reply:
        # The standard reply has no host field, and only grid clients accept an address in it.
        [stripe] = await session.channels.open_listeners(1, prefers_local=True)
        connection = session.connection  # behind a load balancer, the client does not know this host
        is_local = stripe.node.data_host in (None, connection.local_host) and not connection.forwarded_host
        address_text = f"|||{stripe.address.port}|" if is_local else stripe.address.format_extended()
        return Reply(129 if is_delayed else 229, f"Entering Extended Passive Mode ({address_text})")

    return await _enter_passive_mode(session, open_listener)


async def handle_spas(session: ControlSession, argument: str) -> Reply:
    async def open_listener(is_delayed: bool) -> Reply:
        # The Globus client takes only one address from a delayed reply.
        stripes = await session.channels.open_listeners(
            1 if is_delayed else session.endpoint.config.gridftp.stripes
        )
        addresses = [stripe.address for stripe in stripes]
        lines = [
            address.format_extended() if argument.strip() or address.is_ipv6 else address.format_classic()
            for address in addresses
        ]
        if is_delayed:
            return Reply(
                129 if lines[0].startswith("|") else 127, f"Entering Striped Passive Mode ({lines[0]})"
            )
        return Reply(229, "Entering Striped Passive Mode.", lines)

    return await _enter_passive_mode(session, open_listener)


async def _enter_passive_mode(
    session: ControlSession, open_listener: Callable[[bool], Awaitable[Reply]]
) -> Reply:
    if not session.options.is_passive_delayed:
        return await open_listener(False)
    session.channels.close()
    session.channels.open_delayed = partial(open_listener, True)
    return Reply(200, "Passive delayed.")
