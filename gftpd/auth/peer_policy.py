"""Which addresses a client may make the server connect to, and which subjects may open an IPC connection."""

from collections.abc import Iterable

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.distinguished_names import is_same_subject
from gftpd.auth.x509.trust_store import Peer
from gftpd.wire.addresses import Address, parse_ip


def is_same_host(first_host: str, second_host: str) -> bool:
    """Return whether two IP addresses are equal, or both are loopback addresses."""
    first_ip, second_ip = parse_ip(first_host), parse_ip(second_host)
    return first_ip == second_ip or (first_ip.is_loopback and second_ip.is_loopback)


def get_peer_rejection_reason(host: str, client: str, allow_local: bool) -> str | None:
    """Return why the IP address `client` may not make the server connect to `host`, or None if it may.

    This keeps a remote client from reaching services that trust this host or its network link.
    """
    target_ip = parse_ip(host)
    if target_ip.is_multicast:
        return "multicast addresses are not allowed"
    is_local = target_ip.is_loopback or target_ip.is_link_local or target_ip.is_unspecified
    if is_local and not (allow_local or parse_ip(client).is_loopback):
        return "loopback and link-local addresses are not allowed (security.allow_local_peers)"
    return None


def get_data_peer_rejection_reason(
    target: Address, client: str, anonymous: bool, allow_local: bool
) -> str | None:
    """Return why `client` may not name `target` in PORT, EPRT or SPOR, or None if it may."""
    if target.port < 1024:
        return "ports below 1024 are not allowed"
    if anonymous and not is_same_host(target.host, client):
        return "anonymous users may name only their own host"
    return get_peer_rejection_reason(target.host, client, allow_local)


def check_ipc_peer(peer: Peer, subjects: Iterable[str]) -> None:
    """Raise AuthenticationError unless `peer`, a front end or a remote node, has one of `subjects`."""
    if not any(is_same_subject(peer.subject, subject) for subject in subjects):
        raise AuthenticationError(f"{peer.subject} is not among the subjects allowed for IPC connections")
