"""Bearer token discovery, and where a token is sent."""

import contextlib
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from gftpd.client import Client, CopyOptions, Retrying
from gftpd.client.location import parse_location
from gftpd.client.tokens import TokenLoader
from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.token_issuer import LocalIssuer


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as server:
        yield server


@pytest.fixture(scope="module")
def token_endpoint(tmp_path_factory, pki, issuer):
    server = Endpoint(tmp_path_factory.mktemp("tokens"), pki, {"nodes": {"local": 1}})
    export = server.make_export(read=[issuer.url], write=[issuer.url])
    trusted_issuer = {"url": issuer.url, "audiences": ["se.example.org"]}
    server.update_config({"https": {"issuer": [trusted_issuer]}, "export": [export]})
    with server:
        yield server


def test_discovery_follows_the_wlcg_order(monkeypatch, tmp_path):
    (tmp_path / "named").write_bytes(b"\xef\xbb\xbf from-named-file\r\n")
    (tmp_path / f"bt_u{os.geteuid()}").write_text("from-runtime-directory\n")
    found_tokens = []

    for variable, value in [
        ("XDG_RUNTIME_DIR", tmp_path),
        ("BEARER_TOKEN_FILE", tmp_path / "named"),
        ("BEARER_TOKEN", " "),
        ("BEARER_TOKEN", "from-variable"),
    ]:
        monkeypatch.setenv(variable, str(value))
        found_tokens.append(TokenLoader(None).load_token().value)

    assert found_tokens == ["from-runtime-directory", "from-named-file", "from-named-file", "from-variable"]


@pytest.mark.parametrize("content", [b"secret\r\nX-Injected: 1", b"Bearer secret", "secret".encode("utf-16")])
def test_malformed_token_file_is_rejected_without_quoting_it(monkeypatch, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(tmp_path / "token"))

    with pytest.raises(OSError, match="is not one bearer token") as raised:
        TokenLoader(None).load_token()

    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


def test_token_alone_authorizes_upload_and_third_party_copy(token_endpoint, issuer, pki, tmp_path):
    content, events = write_random_file(tmp_path / "f", 5000), []
    token = issuer.issue_token({"scope": "storage.read:/ storage.modify:/"})

    with Client(proxy=tmp_path / "none", ca_dir=pki.ca_dir, token=token) as client:
        client.copy(tmp_path / "f", token_endpoint.https_url("a"))
        client.copy(token_endpoint.https_url("a"), token_endpoint.https_url("b"), on_event=events.append)

    assert (token_endpoint.root / "b").read_bytes() == content
    assert not any(isinstance(event, Retrying) for event in events)
    assert token_endpoint.wait_for_record("transfer", path="/b")["verb"] == "COPY"


@pytest.mark.parametrize(
    ("claims", "expected_text"),
    [
        ({"exp": 1_600_000_000}, "the token from BEARER_TOKEN expired at 2020-09-13 12:26:40 UTC; get a new"),
        ({"aud": "other.example.org"}, "rejected the token from BEARER_TOKEN"),
        (None, "requires a credential"),
    ],
    ids=["expired", "other-audience", "absent"],
)
def test_unusable_token_exits_1_with_cause_and_hint(
    gftpd, token_endpoint, issuer, tmp_path, claims, expected_text
):
    write_random_file(tmp_path / "f", 10)
    token = issuer.issue_token(claims) if claims else ""

    result = gftpd(
        "copy",
        tmp_path / "f",
        token_endpoint.https_url("c"),
        BEARER_TOKEN=token,
        X509_USER_PROXY=tmp_path / "none",
    )

    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert expected_text in result.stderr
    assert not (token_endpoint.root / "c").exists()


def test_long_token_in_error_response_is_not_quoted(tmp_path):
    token, response = "secret" * 100, SimpleNamespace(status=400, headers={"server": "gftpd/1"})
    with Client(proxy=tmp_path / "none", token=token) as client:
        http = client._get_storage(parse_location("davs://localhost/")).http

        error = http._make_status_error(response, f"malformed: {token}".encode())

    assert error.strerror.startswith("malformed: (the token) (HTTP 400")


class _RedirectingHandler(BaseHTTPRequestHandler):
    """A server without WebDAV. It has the file "data", or redirects to `server.location`."""

    def do_GET(self):
        self.server.authorizations.add(self.headers["Authorization"])
        self.send_response(307 if self.server.location else 200)
        self.send_header("Location", self.server.location)
        self.send_header("Content-Length", 4)
        self.end_headers()
        self.wfile.write(b"data" * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_file(pki, scheme, location=""):
    with ThreadingHTTPServer(("127.0.0.1", 0), _RedirectingHandler) as server:
        if scheme == "https":
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(pki.host_cert, pki.host_key)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.location, server.authorizations = location, set()
        server.url = f"{scheme}://127.0.0.1:{server.server_port}/f"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("schemes", "expected_authorizations", "is_copied"),
    [
        (("https", "https"), [{"Bearer secret"}, {"Bearer secret"}], True),
        (("https", "http"), [{"Bearer secret"}, set()], False),
        (("http", "https"), [{None}, {None}], True),
    ],
)
def test_token_goes_only_to_named_https_server_and_its_https_redirects(
    pki, tmp_path, schemes, expected_authorizations, is_copied
):
    with (
        serve_file(pki, schemes[1]) as target,
        serve_file(pki, schemes[0], target.url) as named_server,
        Client(proxy=tmp_path / "none", ca_dir=pki.ca_dir, token="secret") as client,
        contextlib.nullcontext() if is_copied else pytest.raises(OSError, match="from https to http"),
    ):
        client.copy(named_server.url, tmp_path / "f", CopyOptions(retries=0))

    assert [named_server.authorizations, target.authorizations] == expected_authorizations
    assert [path.read_bytes() for path in tmp_path.glob("f")] == [b"data"] * is_copied
