import pytest

from gftpd.dsi import Denied, Invalid
from gftpd.webdav.tpc.urls import Url, can_send_credentials, filter_permitted_addresses, get_transfer_headers

LOCAL_ADDRESSES = [
    "127.0.0.1",
    "127.8.8.8",
    "::1",
    "::ffff:127.0.0.1",
    "169.254.1.1",
    "fe80::1",
    "0.0.0.0",
    "::",
]


@pytest.mark.parametrize("address", LOCAL_ADDRESSES)
def test_local_address_requires_local_client_or_allow_local_peers(address):
    with pytest.raises(Denied):
        filter_permitted_addresses([address], "192.0.2.1", False)
    assert filter_permitted_addresses([address, "192.0.2.9"], "192.0.2.1", False) == ["192.0.2.9"]
    assert filter_permitted_addresses([address], "::1", False) == [address]
    assert filter_permitted_addresses([address], "192.0.2.1", True) == [address]


@pytest.mark.parametrize(
    ("initial_url", "location", "is_allowed"),
    [
        ("https://a/f", "https://b/g", True),
        ("https://a/f", "g", True),
        ("https://a/f", "http://a/f", False),
        ("https://a/f", "http://a:443/f", False),
        ("http://a/f", "/g", True),
        ("http://a/f", "http://b/f", False),
    ],
)
def test_credentials_do_not_follow_a_redirect_to_plain_http(initial_url, location, is_allowed):
    url = Url.parse(initial_url)
    assert can_send_credentials([url, url.resolve_redirect(location)]) == is_allowed


def test_credentials_are_not_sent_after_plain_http_hop():
    assert not can_send_credentials([Url.parse(url) for url in ("https://a/f", "http://b/f", "https://c/f")])


@pytest.mark.parametrize(
    "text", ["file:///etc/passwd", "/f", "https://", "https://u:p@h/", "https://h:x/", "https://[/"]
)
def test_url_other_than_http_or_https_is_rejected(text):
    with pytest.raises(Invalid):
        Url.parse(text)


def test_url_string_omits_query():
    assert str(Url.parse("davs://[::1]:8443/a b?authz=secret")) == "https://[::1]:8443/a%20b"


def test_transfer_headers_are_selected_and_framing_headers_rejected():
    assert get_transfer_headers({"authorization": "ours", "transferheaderx-a": "1"}) == {"x-a": "1"}
    with pytest.raises(Invalid):
        get_transfer_headers({"transferheadercontent-length": "1"})
