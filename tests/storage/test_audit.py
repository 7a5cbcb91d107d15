"""The `audit` records and their counters, for both protocols."""

import copy
import hashlib
import os

import pytest

from tests.auth.test_revalidation import log_in
from tests.support.admin import get_metric, get_page, get_status
from tests.support.certificates import write_lsc_file
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.pki import UNMAPPED_USER
from tests.support.processes import is_port_open, wait_until
from tests.support.remote_node import RemoteNode, make_node_listener_settings
from tests.support.token_issuer import LocalIssuer
from tests.webdav.client import Dav

METRIC = "gftpd_namespace_operations_total"
PROPERTY_UPDATE = '<propertyupdate xmlns="DAV:"><set><prop><{0}>{1}</{0}></prop></set></propertyupdate>'


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as token_issuer:
        yield token_issuer


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, pki, issuer):
    directory = tmp_path_factory.mktemp("gftpd")
    write_lsc_file(pki, directory / "vomsdir")
    trusted = {"url": issuer.url, "audiences": ["se.example.org"]}
    settings = {"nodes": {"local": 1}, "https": {"issuer": [trusted]}, "admin": {}}
    endpoint = Endpoint(directory, pki, settings | {"security": {"voms_dir": directory / "vomsdir"}})
    exports = [
        endpoint.make_export(write=["alice", issuer.url]),
        endpoint.make_export(path="/once", write_once=True, delete=["/lsst/Role=reaper"]),
        endpoint.make_export(path="/flat", recursive_delete=False),
        endpoint.make_export(path="/public", write=["anonymous"]),
    ]
    endpoint.update_config({"export": exports})
    with endpoint:
        yield endpoint


@pytest.fixture
def server(shared_server):
    """A directory that holds the file f and the tree d."""
    view = shared_server.create_subdirectory()
    (view.root / "d/sub").mkdir(parents=True)
    for name in ("f", "d/a", "d/sub/b"):
        (view.root / name).write_bytes(b"data")
    return view


def run_commands(server, lines, user="alice", export=""):
    with RawFtpClient.login(server, server.pki, user) as ftp:
        ftp.expect(f"CWD {export}{server.prefix}", 250)
        return [ftp.command(line) for line in lines][-1]


def get_audit_records(server):
    """Return all records of the test, after a last operation has shown that none is pending."""
    Dav(server)("MKCOL", "last")
    server.wait_for_record("audit", path=server.path("last"))
    return [record for record in server.get_log_records("audit") if record["path"] != server.path("last")]


def summarize_records(server, export=""):
    return [
        (record["operation"], record["path"].removeprefix(export + server.path()), record["result"])
        for record in get_audit_records(server)
    ]


@pytest.mark.parametrize(
    ("lines", "operation", "name", "details"),
    [
        (["DELE f"], "delete", "f", {}),
        (["MKD new"], "mkdir", "new", {}),
        (["RNFR f", "RNTO /renamed"], "rename", "f", {"target": "/renamed"}),
        (["SITE CHMOD 640 f"], "chmod", "f", {"value": "0640"}),
        ([f"SITE CHGRP {os.getgid()} f"], "chgrp", "f", {"value": str(os.getgid())}),
        (["MFMT 19700101000100 f"], "utime", "f", {"value": "60.0"}),
        (["SITE TRNC 2 f"], "truncate", "f", {"value": "2"}),
        (["SITE SYMLINKFROM /renamed", "SITE SYMLINKTO link"], "symlink", "link", {"target": "/renamed"}),
    ],
)
def test_gridftp_change_has_one_record_when_rejected_and_when_done(
    server, pki, lines, operation, name, details
):
    run_commands(server, lines, "bob")
    run_commands(server, lines, "alice")

    rejected, done = get_audit_records(server)

    common = {"operation": operation, "path": server.path(name), "protocol": "gridftp", "client": "127.0.0.1"}
    common |= details | {"event": "audit", "export": "/"}
    alice = {"user": "alice", "subject": pki.subject("alice"), "grant": "alice"}
    assert done == common | alice | {"result": "ok", "time": done["time"]}
    assert rejected.items() >= (common | {"result": "refused", "user": "bob", "errno": "EACCES"}).items()
    assert "grant" not in rejected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("SITE CHMOD 4755 f", ("chmod", "f", "refused")),
        ("DELE .gftpd-x", ("delete", ".gftpd-x", "refused")),
        ("RNFR absent", ("rename", "absent", "failed")),
        ("SITE RDEL absent", ("rmdir", "absent", "failed")),
        ("RMD d", ("rmdir", "d", "failed")),
    ],
)
def test_failed_gridftp_change_has_one_record(server, line, expected):
    run_commands(server, [line])
    server.wait_for_record("audit", result=expected[2])  # the front end and the node write separately

    assert summarize_records(server) == [expected]


@pytest.mark.parametrize(
    ("method", "name", "options", "operation"),
    [
        ("DELETE", "f", {}, "delete"),
        ("MKCOL", "new", {}, "mkdir"),
        ("MOVE", "f", {"Destination": "/moved"}, "rename"),
        ("PROPPATCH", "f", {"body": PROPERTY_UPDATE.format("lastmodified", 60)}, "utime"),
    ],
)
def test_https_change_has_one_record_for_each_credential(server, issuer, method, name, options, operation):
    tokens = ["invalid", issuer.issue_token({"jti": "reader"})]
    tokens.append(issuer.issue_token({"jti": "writer", "scope": "storage.modify:/"}))

    Dav(server, "bob")(method, name, **options)
    for token in tokens:
        Dav(server, token=token)(method, name, **options)

    records = get_audit_records(server)
    assert [(record["result"], record.get("token_id"), record.get("grant")) for record in records] == [
        ("refused", None, None),
        ("refused", None, None),
        ("refused", "reader", None),
        ("ok", "writer", issuer.url),
    ]
    assert {(record["operation"], record["path"], record.get("target")) for record in records} == {
        (operation, server.path(name), options.get("Destination"))
    }
    assert tokens[-1] not in server.read_log()


@pytest.mark.parametrize(
    ("method", "name", "options", "expected"),
    [
        ("DELETE", "f", {"If_Match": '"other"'}, ("delete", "f", "failed")),
        ("MKCOL", "d", {}, ("mkdir", "d", "failed")),
        ("MOVE", "f", {"Destination": "/absent/f"}, ("rename", "f", "failed")),
        ("PROPPATCH", "f", {"body": PROPERTY_UPDATE.format("getetag", 1)}, ("utime", "f", "refused")),
        ("PUT", "parent/f", {"body": b"data"}, ("mkdir", "parent", "ok")),
    ],
)
def test_other_https_request_has_one_record(server, method, name, options, expected):
    Dav(server)(method, name, **options)

    assert summarize_records(server) == [expected]


def test_long_group_name_is_truncated(server):
    run_commands(server, [f"SITE CHGRP {'g' * 100_000} f"], "bob")

    [record] = get_audit_records(server)

    assert record["value"] == "g" * 256


@pytest.mark.parametrize("export", ["", "/public"])
def test_record_of_unmapped_certificate_names_its_subject(server, pki, export):
    view = copy.copy(server)
    view.prefix = export + server.prefix

    Dav(view, UNMAPPED_USER)("DELETE", "f")

    [record] = get_audit_records(server)
    assert (record["user"], record["subject"]) == ("anonymous", pki.subject(UNMAPPED_USER))
    assert record["result"] == ("ok" if export else "refused")


def test_record_of_macaroon_names_its_hash(server):
    macaroon = Dav(server).request_macaroon("", "DELETE")

    Dav(server, token=macaroon)("DELETE", "f")

    [record] = get_audit_records(server)
    assert record["token_id"] == f"sha256:{hashlib.sha256(macaroon.encode()).hexdigest()[:16]}"


def test_write_once_delete_names_role_and_is_counted(server, pki, tmp_path):
    proxy = pki.make_voms_proxy(UNMAPPED_USER, tmp_path / "reaper.pem", ["/lsst", "/lsst/Role=reaper"])
    path = "/once" + server.path("f")

    run_commands(server, [f"DELE {path}"])
    with log_in(server, proxy) as reaper:
        reaper.expect(f"DELE {path}", 250)

    assert server.wait_for_record("audit", result="ok")["grant"] == "/lsst/Role=reaper"
    wait_until(lambda: get_metric(server, METRIC, export="/once") == 2, "both operations to be counted")
    assert get_metric(server, METRIC, export="/once", operation="delete", result="ok") == 1
    failure = get_status(server)["rejections"][0]
    assert (failure["verb"], failure["path"], failure["user"]) == ("delete", path, "alice")


@pytest.mark.parametrize("protocol", ["gridftp", "https"])
def test_recursive_delete_names_every_entry(server, protocol):
    (server.root / "d/link").symlink_to("../f")
    (server.root / "d/dangling").symlink_to("missing")
    (server.root / "d/outside").symlink_to(server.directory)
    (server.root / "d/sub/sibling").symlink_to("../a")
    os.mkfifo(server.root / "d/fifo")

    if protocol == "gridftp":
        run_commands(server, ["SITE RDEL d"])
    else:
        Dav(server)("DELETE", "d")

    names = ("a", "dangling", "fifo", "link", "outside", "sub/b", "sub/sibling")
    files = [("delete", f"d/{name}", "ok") for name in names]
    assert sorted(summarize_records(server)) == [*files, ("rmdir", "d", "ok"), ("rmdir", "d/sub", "ok")]


def test_export_without_recursive_delete_removes_only_empty_directories(server):
    (server.root / "empty").mkdir()
    flat = Dav(server)
    flat.server = copy.copy(server)
    flat.server.prefix = f"/flat{server.prefix}"

    reply = run_commands(server, ["SITE RDEL d"], export="/flat")
    statuses = [
        flat("DELETE", "d").status,
        flat("MOVE", "f", Destination=flat.server.path("d"), Overwrite="T").status,
        flat("COPY", "f", Destination=flat.server.path("d"), Overwrite="T").status,
        flat("DELETE", "empty").status,
    ]

    assert reply.code == 550 and "export.recursive_delete" in reply.text
    assert statuses == [403, 403, 403, 204]
    assert (server.root / "d/sub/b").exists()
    assert [result for _, _, result in summarize_records(server, "/flat")] == [*["refused"] * 4, "ok"]


def test_name_with_markup_and_invalid_bytes_stays_text(server):
    Dav(server, "bob")("DELETE", "%22%7D%3Cscript%3E%1B%E2%80%A8%FF")

    [record] = get_audit_records(server)

    assert record["path"] == server.path('"}<script>\x1b\u2028\udcff')
    wait_until(lambda: b"&lt;script&gt;" in get_page(server, "/").data, "the rejection on the status page")


def test_front_end_logs_and_counts_records_of_remote_node(start_endpoint, pki, tmp_path):
    server = start_endpoint(make_node_listener_settings(pki) | {"https": {}, "admin": {}})
    (server.root / "d").mkdir()
    for index in range(600):
        (server.root / f"d/{index}").touch()

    with RemoteNode(tmp_path, server):
        wait_until(lambda: is_port_open(server.https_port), "the node's HTTPS port")
        Dav(server)("DELETE", "d")
        server.wait_for_record("audit", operation="rmdir")

    paths = [record["path"] for record in server.get_log_records("audit", operation="delete")]
    assert sorted(paths) == sorted(f"/d/{index}" for index in range(600))
    assert get_metric(server, METRIC, operation="delete", result="ok") == 600
