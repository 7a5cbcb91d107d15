"""Checks that the ports of a configuration can be bound, for `gftpd check`."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress

from gftpd.cli.operator_commands import send_request
from gftpd.config.endpoint import Config
from gftpd.config.field_types import parse_ports
from gftpd.config.load import ConfigError
from gftpd.frontend.monitoring.findings import Finding, Severity
from gftpd.ipc.operator_messages import EndpointState, GetEndpointState
from gftpd.wire.addresses import Address, parse_host_and_port

_WILDCARD_HOSTS = ("0.0.0.0", "::")


def check_ports(config: Config) -> Iterator[Finding]:
    """Yield a finding for each port that cannot be bound, unless the running endpoint itself has it."""
    own_ports: list[int] = []
    with suppress(ConfigError):
        own_ports = send_request(config.state_dir, GetEndpointState(), EndpointState).ports
    settings = {
        "gridftp.listen": config.gridftp.listen if config.gridftp.enabled else None,
        "https.listen": config.https.listen if config.https and config.nodes.local else None,
        "admin.listen": config.admin.listen if config.admin else None,
        "nodes.listen": config.nodes.listen,
    }
    addresses = [(key, parse_host_and_port(setting)) for key, setting in settings.items() if setting]
    for index, (key, address) in enumerate(addresses):
        error = _try_bind(address)
        if error and not (error.errno == errno.EADDRINUSE and address.port in own_ports):
            # The service may have CAP_NET_BIND_SERVICE, although this process does not.
            severity = Severity.WARNING if error.errno == errno.EACCES else Severity.OUTAGE
            yield Finding(severity, "port", f"{key}: cannot listen on {address}: {error.strerror}")
        for other_key, other in addresses[:index]:
            if _is_overlapping(address, other):
                yield Finding(Severity.OUTAGE, "port", f"{key}: {other_key} also has the port {address.port}")
    if config.gridftp.enabled and config.nodes.local and (ports := parse_ports(config.gridftp.data_ports)):
        host = parse_host_and_port(config.gridftp.listen).host
        if all(_try_bind(Address(host, port)) for port in ports):
            severity = Severity.WARNING if own_ports else Severity.PROBLEM  # its transfers may have them all
            yield Finding(
                severity, "port", f"gridftp.data_ports: no port of {config.gridftp.data_ports} can be bound"
            )


def _try_bind(address: Address) -> OSError | None:
    """Bind without listening, which neither accepts a client nor disturbs a server that is starting."""
    try:
        with socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
    except OSError as error:
        return error
    return None


def _is_overlapping(first: Address, second: Address) -> bool:
    is_same_host = (
        first.host == second.host or first.host in _WILDCARD_HOSTS or second.host in _WILDCARD_HOSTS
    )
    return first.port == second.port != 0 and is_same_host
