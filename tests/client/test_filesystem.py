"""gsiftp:// through fsspec, with its own abstract suite."""

import io
import sys

import fsspec
import pandas
import pytest
from fsspec.tests import abstract

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import run_program


class TestAbstractSuite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractFixtures,
):
    @pytest.fixture
    def fs(self, endpoint, storage_options):
        return fsspec.filesystem("gsiftp", host=endpoint.host, port=endpoint.port, **storage_options)

    @pytest.fixture
    def fs_path(self, endpoint):
        return endpoint.prefix


def test_pandas_writes_and_reads_url(server, storage_options):
    table = pandas.DataFrame({"n": range(100)})
    table.to_csv(server.url("t.csv"), index=False, storage_options=storage_options)
    assert (server.root / "t.csv").read_text() == table.to_csv(index=False)
    loaded_table = pandas.read_csv(server.url("t.csv"), storage_options=storage_options)
    assert loaded_table.equals(table)


def test_exception_during_write_publishes_nothing(endpoint, storage_options):
    fs, path = fsspec.url_to_fs(endpoint.url("f"), **storage_options)
    with pytest.raises(ZeroDivisionError), fs.open(path, "wb") as file:
        file.write(b"half")
        file.write(1 / 0)
    assert snapshot_directory(endpoint.root) == {}


@pytest.fixture
def fs(endpoint, storage_options):
    return fsspec.url_to_fs(endpoint.url(), **storage_options)[0]


def test_full_temporary_directory_publishes_nothing(endpoint, pki, tmp_path):
    program = "import sys, fsspec\nwith fsspec.open(sys.argv[1], 'wb') as file: file.write(bytes(6 << 20))"
    script = 'mount -t tmpfs -o size=1m none "$TMPDIR" && "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, "-", sys.executable, "-c", program, endpoint.url("f")]
    result = run_program(*command, env=pki.env(TMPDIR=tmp_path), check=False)
    assert "No space left" in result.stderr
    assert snapshot_directory(endpoint.root) == {}


def test_transaction_publishes_only_on_success(fs, endpoint):
    with pytest.raises(ZeroDivisionError), fs.transaction, fs.open(endpoint.path("f"), "w") as file:
        file.write("half")
        file.write(1 / 0)
    with fs.transaction:
        fs.pipe(endpoint.path("f"), b"whole")
        assert snapshot_directory(endpoint.root) == {}
    assert (endpoint.root / "f").read_bytes() == b"whole"


@pytest.mark.parametrize(
    ("source", "target", "names"),
    [
        ("d/a", "new/c", "new/c d/b[1]"),
        ("d/b[1]", "c", "d/a c"),
        ("d/a", "e", "e/a d/b[1]"),
        ("d", "e", "e/d/a e/d/b[1]"),
        ("d/", "e", "e/a e/b[1]"),
        ("d/*", "new", "new/a new/b[1]"),
        ("d/a", "d/", "d/a d/b[1]"),
        ("d/*", "d", "d/a d/b[1]"),
        ("d", "d", "d/a d/b[1]"),
    ],
)
def test_mv_preserves_all_files(fs, endpoint, source, target, names):
    contents = [write_random_file(endpoint.root / name, 10) for name in ("d/a", "d/b[1]")]
    (endpoint.root / "e").mkdir()
    fs.mv(endpoint.path(source), endpoint.path(target), recursive=True)
    assert snapshot_directory(endpoint.root) == dict(
        zip(names.split(), map(compute_fingerprint, contents), strict=True)
    )


def test_mv_that_would_lose_files_is_rejected(fs, endpoint):
    for name in ("d/a", "d/inner/a"):
        write_random_file(endpoint.root / name, 10)
    before, path = snapshot_directory(endpoint.root), endpoint.path
    with pytest.raises(OSError):
        fs.mv(path("d"), path("d/inner"), recursive=True)
    with pytest.raises(ValueError, match="maxdepth"):
        fs.mv(path("d"), path("e"), recursive=True, maxdepth=1)
    with pytest.raises(ValueError, match="same name"):
        fs.mv([path("d/a"), path("d/inner/a")], path("e"))
    assert snapshot_directory(endpoint.root) == before


@pytest.mark.parametrize("method", ["exists", "isdir", "isfile", "find", "glob"])
def test_rejected_login_is_not_reported_as_missing_file(endpoint, storage_options, pki, method):
    fs, _ = fsspec.url_to_fs(endpoint.url(), **storage_options | {"proxy": str(pki.proxy("mallory"))})
    with pytest.raises(PermissionError, match="rejected the login"):
        getattr(fs, method)(endpoint.path("*"))


def test_recursive_get_raises_for_unlistable_directory(fs, endpoint, local, monkeypatch):
    def listdir(location, real=fs.client.listdir):
        if location.name == "locked":
            raise PermissionError
        return real(location)

    write_random_file(endpoint.root / "d/locked/f", 10)
    monkeypatch.setattr(fs.client, "listdir", listdir)
    with pytest.raises(PermissionError):
        fs.get(endpoint.path("d"), str(local.root), recursive=True)


def test_unstrip_protocol_keeps_account():
    url = "gsiftp://alice@example.org:2811/a"
    fs, path = fsspec.url_to_fs(url)
    full_url = fs.unstrip_protocol(path)
    assert full_url == url


@pytest.mark.parametrize("other_address", [{"host": "other.example.org"}, {"port": 1}])
def test_url_of_another_server_is_rejected(fs, endpoint, other_address):
    write_random_file(endpoint.root / "f", 10)
    with pytest.raises(ValueError, match="is not on"):
        fs.rm(endpoint.url("f", **other_address))
    exists = fs.exists(endpoint.url("f"))
    assert exists


def test_port_as_storage_option(endpoint, storage_options):
    content = write_random_file(endpoint.root / "f", 10)
    with fsspec.open(
        f"gsiftp://localhost{endpoint.path('f')}", port=endpoint.port, **storage_options
    ) as file:
        data = file.read()
        assert data == content


class RecordingCallback(fsspec.Callback):
    def __init__(self):
        super().__init__()
        self.branches = {}

    def branched(self, source, _destination):
        return self.branches.setdefault(source.rpartition("/")[2], RecordingCallback())


@pytest.mark.parametrize("count", [1, 150])
def test_recursive_put_and_get_report_progress(server, local, storage_options, count):
    fs, path = fsspec.url_to_fs(server.url("tree"), **storage_options)
    sizes = {f"f{number}": number * 101 for number in range(1, count + 1)}
    for name, size in sizes.items():
        write_random_file(local.root / f"tree/d{size % 3}/{name}", size)
    (local.root / "tree/empty").mkdir()

    fs.put(str(local.root / "tree"), path, recursive=True, callback=(put_callback := RecordingCallback()))
    fs.get(path, str(local.root / "back"), recursive=True, callback=(get_callback := RecordingCallback()))

    assert (
        snapshot_directory(local.root / "back")
        == snapshot_directory(server.root / "tree")
        == snapshot_directory(local.root / "tree")
    )
    assert (local.root / "back/empty").is_dir()
    for callback in (put_callback, get_callback):
        assert callback.value == callback.size == 1 + len(list((local.root / "tree").rglob("*")))
        assert {name: branch.value for name, branch in callback.branches.items()} == sizes


@pytest.mark.parametrize(
    ("name", "expected_message"), [("absent", "/absent: No such"), ("x\ny", "/x%0Ay: .*line break")]
)
def test_get_of_list_reports_failed_file_and_copies_others(fs, endpoint, local, name, expected_message):
    content = write_random_file(endpoint.root / "a", 10)
    with pytest.raises(OSError, match=expected_message):
        fs.get(
            [endpoint.path(file_name) for file_name in ("a", name, "a")],
            [str(local.root / file_name) for file_name in "abb"],
        )
    assert snapshot_directory(local.root) == dict.fromkeys("ab", compute_fingerprint(content))


def test_get_into_file_objects(fs, endpoint):
    content = write_random_file(endpoint.root / "a", 10)
    fs.get([endpoint.path("a")], [file := io.BytesIO()])
    assert file.getvalue() == content


def test_destination_with_trailing_slash_is_directory(fs, endpoint, local):
    content = write_random_file(local.root / "a", 10)
    fs.client.copy_files([(local.root / "a", endpoint.url("new/"))])
    assert snapshot_directory(endpoint.root) == {"new/a": compute_fingerprint(content)}


def test_last_source_for_one_destination_wins(fs, endpoint, local):
    contents = [write_random_file(local.root / name, 10) for name in "ab"]
    fs.put([str(local.root / name) for name in "ab"], [endpoint.path("f")] * 2)
    assert (endpoint.root / "f").read_bytes() == contents[1]


@pytest.mark.parametrize("name", ["d", "link"])
def test_file_onto_directory_raises_eisdir(server, local, storage_options, name):
    fs, _ = fsspec.url_to_fs(server.url(), **storage_options)
    for directory in (server, local):
        write_random_file(directory.root / "d/inner", 10)
        write_random_file(directory.root / "f", 10)
        (directory.root / "link").symlink_to("d")
    before = snapshot_directory(server.root), snapshot_directory(local.root)
    for attempt in (
        lambda: fs.pipe_file(server.path(name), b"x"),
        lambda: fs.put_file(local.root / "f", server.path(name)),
        lambda: fs.cp_file(server.path("f"), server.path(name)),
        lambda: fs.get_file(server.path("f"), local.root / name),
    ):
        with pytest.raises(IsADirectoryError):
            attempt()
    assert (snapshot_directory(server.root), snapshot_directory(local.root)) == before


def test_directory_at_destination_fails_only_that_file(client, server, local):
    content = write_random_file(local.root / "f", 10)
    (server.root / "d").mkdir()
    with pytest.raises(IsADirectoryError):
        client.copy_files([(local.root / "f", server.url(name)) for name in "ade"])
    assert snapshot_directory(server.root) == dict.fromkeys("ae", compute_fingerprint(content))


def test_put_in_create_mode_keeps_existing_file(fs, endpoint, local):
    old = write_random_file(endpoint.root / "f", 10)
    write_random_file(local.root / "f", 10)
    with pytest.raises(FileExistsError):
        fs.put(str(local.root / "f"), endpoint.path("f"), mode="create")
    assert (endpoint.root / "f").read_bytes() == old
