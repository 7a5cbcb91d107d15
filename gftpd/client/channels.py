"""Negotiates data channels with a server, and opens the client's side of them."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from gftpd.client.channel_cache import ChannelLayout
from gftpd.client.control import CONNECT_TIMEOUT_SECONDS
from gftpd.client.errors import ErrorWithHint, is_transient, wrap_parse_errors
from gftpd.client.pool import SessionPool
from gftpd.client.session import FtpSession
from gftpd.dsi import Failure
from gftpd.net.channel import ActiveChannel, Channel, ConnectionOptions, PassiveChannel
from gftpd.net.channel_security import DataChannelSecurity
from gftpd.wire.addresses import Address, parse_ip
from gftpd.wire.reply_parser import parse_addresses

_MAX_UNCACHED_DOWNLOADS = 8
_INBOUND_TIMEOUT_SECONDS = 3
"""How long to wait for the server's connection. A firewall drops it without an error."""


class ActiveModeError(Failure):
    """The server cannot connect to this host."""

    default_errno = errno.ENOTCONN


def negotiate_mode(pool: SessionPool, sessions: Sequence[FtpSession], use_mode_e: bool) -> None:
    """Close the cached channels of `sessions`, and set their transfer mode, DCAU and PROT."""
    for session in sessions:
        session.channel_cache.close()
    authenticate = all(session.can_authenticate_data for session in sessions)
    if pool.encrypt and not authenticate:
        raise ErrorWithHint("the data cannot be encrypted; use gsiftp:// servers that offer DCAU")
    settings = {"MODE": "E" if use_mode_e else "S", "DCAU": "A" if authenticate else "N"}
    if authenticate:
        settings |= {"PBSZ": "1048576", "PROT": "P" if pool.encrypt else "C"}
    for session in sessions:
        session.apply_settings(settings)


def request_passive_mode(session: FtpSession, striped: bool) -> list[Address]:
    """Send PASV, EPSV or SPAS, and return the addresses on which the server listens."""
    peer = session.control.connection.peer
    ipv4_verb, ipv6_verb = ("SPAS", "SPAS 2") if striped else ("PASV", "EPSV")
    reply = session.run_command(ipv6_verb if peer.is_ipv6 else ipv4_verb)
    with wrap_parse_errors(session.server):
        return parse_addresses(reply, peer.host)


def request_active_mode(session: FtpSession, addresses: Sequence[Address], stream_count: int) -> None:
    """Send PORT, EPRT or SPOR, so that the server opens `stream_count` connections per address."""
    session.apply_settings({"OPTS RETR": f"Parallelism={stream_count},{stream_count},{stream_count};"})
    verb = "SPOR" if len(addresses) > 1 else "EPRT" if addresses[0].is_ipv6 else "PORT"
    session.run_command(
        " ".join(
            [
                verb,
                *(
                    address.format_extended() if address.is_ipv6 else address.format_classic()
                    for address in addresses
                ),
            ]
        )
    )


@contextmanager
def open_outbound_stream(pool: SessionPool, session: FtpSession) -> Iterator[ActiveChannel]:
    """Yield a channel for one stream mode transfer, in which the client connects."""
    negotiate_mode(pool, [session], use_mode_e=False)
    channel = ActiveChannel(request_passive_mode(session, striped=False)[0])
    channel.apply_options(_make_connection_options(pool, session))
    with _reset_on_failure([channel]):
        yield channel
    channel.close()


@contextmanager
def open_outbound_channels(
    pool: SessionPool, session: FtpSession, layout: ChannelLayout
) -> Iterator[list[ActiveChannel]]:
    """Yield one MODE E channel per stripe, in which the client connects. Cache them afterwards."""
    channels = session.channel_cache.acquire(ActiveChannel, layout)
    if not channels:
        negotiate_mode(pool, [session], use_mode_e=True)
        channels = [ActiveChannel(address) for address in request_passive_mode(session, layout.striped)]
        for channel in channels:
            channel.apply_options(_make_connection_options(pool, session))
    with _reset_on_failure(channels):
        yield channels
    session.channel_cache.release(channels, layout)


def prefers_single_stream(pool: SessionPool, session: FtpSession) -> bool:
    """Return True on a low-latency, unencrypted path, where parallel streams only add contention."""
    return not (session.control.connection.has_high_latency or pool.encrypt)


def can_accept_connections(pool: SessionPool, session: FtpSession) -> bool:
    """Return whether the server can probably connect to this host, which a MODE E download requires."""
    control = session.control
    is_behind_nat = (
        parse_ip(control.connection.peer.host).is_global and not parse_ip(control.local_host).is_global
    )
    return session.is_gridftp and not (
        pool.passive or is_behind_nat or session.server in pool.passive_only_servers
    )


def count_short_download(pool: SessionPool, session: FtpSession) -> bool:
    """Count one short download, and return True once the count exceeds `_MAX_UNCACHED_DOWNLOADS`.

    The caller then opens a cached channel. That is inbound, so a firewall would cause a timeout.
    """
    pool.short_download_counts[session.server] += 1
    return pool.short_download_counts[session.server] > _MAX_UNCACHED_DOWNLOADS


@contextmanager
def open_inbound_channels(
    pool: SessionPool, session: FtpSession, layout: ChannelLayout
) -> Iterator[list[PassiveChannel]]:
    """Yield one MODE E channel per stripe, in which the server connects. Cache them afterwards.

    Raise `ActiveModeError` if the server does not connect.
    """
    channels = session.channel_cache.acquire(PassiveChannel, layout)
    with (
        _reset_on_failure(channels),
        nullcontext() if channels else _open_new_inbound_channels(pool, session, layout, channels),
    ):
        yield channels
    session.channel_cache.release(channels, layout)


@contextmanager
def _open_new_inbound_channels(
    pool: SessionPool, session: FtpSession, layout: ChannelLayout, channels: list[PassiveChannel]
) -> Iterator[None]:
    """Append new listening channels to `channels`, and detect whether the server fails to connect."""
    negotiate_mode(pool, [session], use_mode_e=True)
    connection_options = replace(
        _make_connection_options(pool, session), connect_timeout=_INBOUND_TIMEOUT_SECONDS
    )
    # Only the reply to SPAS reports the number of stripes.
    stripe_count = len(request_passive_mode(session, striped=True)) if layout.striped else 1
    is_negotiated = False
    try:
        for _ in range(stripe_count):
            channels.append(_open_listener(session, server_only=connection_options.security is None))
            channels[-1].apply_options(connection_options)
        request_active_mode(session, [channel.address for channel in channels], layout.streams)
        is_negotiated = True
        yield
    except ActiveModeError:
        raise  # no local port is free, which does not indicate a firewall
    except OSError as error:
        if is_negotiated and (any(channel.connections for channel in channels) or not is_transient(error)):
            raise
        pool.passive_only_servers.add(session.server)
        raise ActiveModeError from error


def _open_listener(session: FtpSession, server_only: bool) -> PassiveChannel:
    """Listen on a free port, within GLOBUS_TCP_PORT_RANGE if that is set."""
    port_range = re.fullmatch(r"([0-9]+)[, ]+([0-9]+)", os.environ.get("GLOBUS_TCP_PORT_RANGE", "").strip())
    control = session.control
    for port in range(int(port_range[1]), min(int(port_range[2]), 65535) + 1) if port_range else [0]:
        try:
            return PassiveChannel(
                Address(control.local_host, port), control.connection.peer.host, server_only
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise ActiveModeError


def _make_connection_options(pool: SessionPool, session: FtpSession) -> ConnectionOptions:
    security = None
    if session.credential and session.can_authenticate_data:
        security = DataChannelSecurity(pool.credentials.trust_store, session.credential, pool.encrypt)
    return ConnectionOptions(
        security, connect_timeout=min(pool.timeout, CONNECT_TIMEOUT_SECONDS), stall_timeout=pool.timeout
    )


@contextmanager
def _reset_on_failure(channels: Sequence[Channel]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for channel in channels:
            channel.close(cleanly=False)
        raise
