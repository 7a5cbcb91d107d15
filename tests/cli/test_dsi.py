import os
import sys

import pytest

from tests.support.endpoint import GFTPD
from tests.support.processes import run_program


def run_dsi_command(*arguments, path=None, **options):
    env = os.environ | {"PYTHONPATH": str(path or "")}
    return run_program(GFTPD, "dsi", *arguments, env=env, **options)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A new plugin, with the metadata that an installation would give it."""
    parent = tmp_path_factory.mktemp("new")
    run_dsi_command("new", "deep-store", cwd=parent)
    directory = parent / "gftpd-deep-store"
    run_program(sys.executable, "-c", "import setuptools; setuptools.setup()", "egg_info", cwd=directory)
    return directory


def test_new_plugin_is_listed_with_built_in_plugins(package):
    lines = [line.split(maxsplit=1) for line in run_dsi_command("list", path=package).stdout.splitlines()]
    assert ["deep-store", "The deep-store storage."] in lines
    assert {"posix", "fsspec", "zip"} <= {line[0] for line in lines}


def test_new_plugin_passes_conformance_suite_and_leaves_no_files(package, tmp_path):
    result = run_dsi_command("test", "deep-store", "-o", f"root={tmp_path}", path=package)
    assert " passed" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_new_plugin_tests_pass(package):
    result = run_program(sys.executable, "-m", "pytest", "-k", "resumes", cwd=package)
    assert "2 passed" in result.stdout


def test_broken_plugin_failure_shows_compared_values(package, tmp_path):
    source = (package / "gftpd_deep_store.py").read_text()
    (tmp_path / "broken.py").write_text(source.replace("length, offset)", "length, 0)"))
    arguments = ["test", "broken:DeepStoreStorage", "-o", f'root="{tmp_path}"', "-k", "requested_range"]
    result = run_dsi_command(*arguments, path=tmp_path, check=False)
    assert result.returncode == 1
    assert "At index 0 diff" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "../up"], "is not a valid plugin name"),
        (["new", "posix"], "already installed"),
        (["new", "deep-store"], "File exists"),
        (["test", "nonesuch"], "there is no plugin"),
        (["test", "posix"], "missing required field `root`"),
        (["test", "posix", "-o", "root"], "invalid options"),
        (["test", "fsspec", "-o", "url=/no/such/place"], "cannot reach the storage"),
    ],
)
def test_invalid_argument_is_reported_without_traceback(package, arguments, message):
    result = run_dsi_command(*arguments, cwd=package.parent, check=False)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
