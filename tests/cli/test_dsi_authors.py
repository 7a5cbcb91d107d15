"""What a plugin's author gets from `gftpd dsi test`, `gftpd check` and mypy."""

import re
import sys

import pytest

from gftpd.dsi import DSI, ForwardingDSI, LockingDSI, Options
from tests.support.cli import run_operator_command
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.processes import run_program

PLUGIN_HEADER = "from examples.folder_dsi import Folder\nfrom gftpd.dsi import *\n"


class Settings(Options, frozen=True):
    root: str


@pytest.fixture
def endpoint(tmp_path, pki):
    """An endpoint that is not started, with a writable and a read-only export."""
    endpoint = Endpoint(tmp_path / "endpoint", pki)
    exports = [endpoint.make_export(path="/writable"), endpoint.make_export(path="/read-only", write=None)]
    endpoint.update_config({"export": exports})
    return endpoint


@pytest.mark.parametrize("base", [DSI, LockingDSI, ForwardingDSI])
def test_type_argument_sets_options_type_and_is_inherited(base):
    class Plugin(base[Settings]):
        pass

    class Subclass(Plugin):
        pass

    assert (Plugin.options_type, Subclass.options_type, base.options_type) == (Settings, Settings, Options)


def test_mypy_reports_misspelled_option_only_for_typed_plugin(tmp_path, pytestconfig):
    pytest.importorskip("mypy")
    (tmp_path / "plugin.py").write_text(
        "from gftpd.dsi import DSI, Options\n"
        "class Settings(Options, frozen=True):\n    root: str\n"
        "def read_typed(dsi: DSI[Settings]) -> object:\n    return dsi.options.rot\n"
        "def read_untyped(dsi: DSI) -> object:\n    return dsi.options.rot\n"
    )

    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir=/dev/null", tmp_path / "plugin.py"]

    result = run_program(*command, cwd=pytestconfig.rootpath, check=False)

    assert re.findall(r"plugin.py:(\d+): error: (.*?) has no", result.stdout) == [("5", '"Settings"')]
    assert "Found 1 error" in result.stdout


@pytest.mark.parametrize(
    ("export_path", "expected_outcome"), [("/writable", "PASSED"), ("/read-only", "SKIPPED")]
)
def test_dsi_test_takes_export_from_config_and_passes_flags_to_pytest(
    endpoint, pki, tmp_path, export_path, expected_outcome
):
    options = ["--config", endpoint.config_file, "--export", export_path]
    pytest_flags = ["--maxfail", "1", "-vv", "-k", "test_link_reads_as_its_target"]
    root_mtime = endpoint.root.stat().st_mtime_ns

    result = run_program(
        GFTPD, "dsi", "test", *options, *pytest_flags, env=pki.env(None, XDG_CACHE_HOME=tmp_path)
    )

    assert re.search(f"test_link_reads_as_its_target .*{expected_outcome}", result.stdout)
    assert (endpoint.root.stat().st_mtime_ns == root_mtime) == (export_path == "/read-only")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [([], "--export: expected one of /writable, /read-only"), (["posix"], "expected either NAME")],
)
def test_dsi_test_with_ambiguous_selection_names_the_choices(endpoint, arguments, expected_message):
    result = run_program(GFTPD, "dsi", "test", "--config", endpoint.config_file, *arguments, check=False)

    assert result.returncode == 2
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("source", "line_number"),
    [
        ("import no_such_library", 3),
        ("class Plugin(Folder)", 3),
        ("class Plugin(Folder):\n def __init__(self, options): options.rot", 4),
        ("class Plugin(Folder):\n def stat(self, path): return {}[path]", 4),
        ("class Plugin(Folder):\n get_site_commands = classmethod(lambda cls, options: 1 / 0)", 4),
        (
            "class S(Folder.options_type):\n def __post_init__(self): {}[0]\n"
            "class Plugin(Folder):\n options_type = S",
            4,
        ),
        ("class Plugin(Folder):\n def stat(self, path): raise Unavailable('the store is down')", None),
        ("class Misspelled(Folder): pass", None),
    ],
    ids=["import", "syntax", "constructor", "stat", "site", "options", "store fault", "wrong name"],
)
def test_check_shows_traceback_only_if_plugin_code_is_at_fault(
    endpoint, tmp_path, monkeypatch, request, source, line_number
):
    module_name = f"faulty_plugin_{request.node.callspec.id.replace(' ', '_')}"
    (tmp_path / f"{module_name}.py").write_text(PLUGIN_HEADER + source)
    monkeypatch.syspath_prepend(tmp_path)
    endpoint.update_config({"export": [endpoint.make_export(dsi=f"{module_name}:Plugin")]})

    result = run_operator_command(endpoint, "check")

    assert result.exit_status != 0
    assert result.stderr.splitlines()[-1].startswith("gftpd: export")
    assert re.findall(rf'{module_name}.py", line (\d+)', result.stderr) == [str(line_number)] * bool(
        line_number
    )
