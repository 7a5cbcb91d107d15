"""The addresses that a client may make the server connect to. These tests open no socket."""

import pytest

from gftpd.auth.peer_policy import get_data_peer_rejection_reason
from gftpd.wire.addresses import Address, parse_address

CLIENT, THIRD_PARTY = "192.0.2.1", "198.51.100.7"
LOCAL_HOSTS = ["127.0.0.1", "127.9.9.9", "0.0.0.0", "169.254.1.1", "::1", "::", "fe80::1", "::ffff:127.0.0.1"]


def get_reason(host, port=5000, client=CLIENT, anonymous=False, allow_local=False):
    return get_data_peer_rejection_reason(Address(host, port), client, anonymous, allow_local)


@pytest.mark.parametrize("client", [CLIENT, "127.0.0.1"])
def test_ports_below_1024_are_rejected_for_every_client(client):
    privileged_port_reason = get_reason(client, 1023, client, allow_local=True)
    unprivileged_port_reason = get_reason(client, 1024, client)

    assert "below 1024" in privileged_port_reason
    assert unprivileged_port_reason is None


@pytest.mark.parametrize("client", [CLIENT, "127.0.0.1"])
def test_third_party_address_requires_an_authenticated_user(client):
    authenticated_reason = get_reason(THIRD_PARTY, client=client)
    anonymous_reason = get_reason(THIRD_PARTY, client=client, anonymous=True)
    own_host_reason = get_reason(f"::ffff:{client}", client=client, anonymous=True)

    assert authenticated_reason is None
    assert "own host" in anonymous_reason
    assert own_host_reason is None


@pytest.mark.parametrize("host", LOCAL_HOSTS)
def test_local_address_requires_a_loopback_client_or_allow_local_peers(host):
    default_reason = get_reason(host)
    loopback_client_reason = get_reason(host, client="::1")
    allowed_reason = get_reason(host, allow_local=True)

    assert "loopback and link-local" in default_reason
    assert loopback_client_reason is None
    assert allowed_reason is None


@pytest.mark.parametrize("argument", ["|2|::ffff:7f00:1|5000|", "|2|[::1%1]|5000|", "127,000,0,1,19,136"])
def test_alternative_notations_of_loopback_are_rejected(argument):
    reason = get_reason(*parse_address(argument))

    assert "loopback" in reason


def test_multicast_address_is_rejected():
    reason = get_reason("224.0.0.1", client="127.0.0.1")

    assert "multicast" in reason
