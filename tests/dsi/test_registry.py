"""A plugin with `async def` interface methods is rejected when it is loaded."""

import uuid

import pytest

from gftpd.dsi import Failure
from gftpd.dsi.registry import PluginError, find_dsi, find_module
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.processes import run_program

IMPORTS = "from gftpd.dsi import DSI, Patch, Sink, Source\n"
BLOCKING_PLUGIN = "from examples.folder_dsi import Folder\nclass Plugin(Folder): pass\n"
ASYNC_SINK = "class Upload(Sink):\n async def commit(self, size, adler32, replace): pass\n"
SINK_FACTORY = (
    "def create_sink_class():\n class Upload(Sink):\n  async def commit(self, size, adler32, replace): pass\n"
)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Return a function that writes an importable module and returns its name."""

    def write(source):
        module_name = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{module_name}.py").write_text(IMPORTS + source)
        monkeypatch.syspath_prepend(tmp_path)
        return module_name

    return write


@pytest.mark.parametrize(
    ("source", "method_name"),
    [
        ("class Plugin(DSI):\n async def command(self, command): pass", "Plugin.command"),
        ("class Plugin(DSI):\n async def listdir(self, path): yield", "Plugin.listdir"),
        ("class Mixin:\n async def trev(self, event): pass\nclass Plugin(Mixin, DSI): pass", "Plugin.trev"),
        (BLOCKING_PLUGIN + ASYNC_SINK, "Upload.commit"),
        (BLOCKING_PLUGIN + "class File(Source):\n async def read(self, offset, length): yield", "File.read"),
        (BLOCKING_PLUGIN + "class Edit(Patch):\n async def sync(self): pass", "Edit.sync"),
    ],
    ids=["dsi", "generator", "mixin", "sink", "source", "patch"],
)
def test_async_method_is_rejected_by_name(write_module, source, method_name):
    module_name = write_module(source)

    with pytest.raises(PluginError, match=f"{method_name} is defined with async def"):
        find_dsi(f"{module_name}:Plugin")


def test_async_sink_in_imported_module_is_rejected(write_module):
    module_name = write_module(f"import {write_module(ASYNC_SINK)}\n{BLOCKING_PLUGIN}")

    with pytest.raises(PluginError, match=r"Upload\.commit"):
        find_dsi(f"{module_name}:Plugin")


def test_async_sink_defined_inside_recv_fails_the_upload(write_module):
    source = "class Plugin(DSI):\n def recv(self, path, upload): create_sink_class()"
    plugin_class = find_dsi(f"{write_module(SINK_FACTORY + source)}:Plugin")

    with pytest.raises(Failure, match=r"Upload\.commit is defined with async def"):
        plugin_class.recv(None, "/file", None)


def test_async_helper_and_async_sink_of_other_plugin_are_accepted(write_module):
    with pytest.raises(PluginError):
        find_dsi(f"{write_module(BLOCKING_PLUGIN + ASYNC_SINK)}:Plugin")
    module_name = write_module("class Plugin(DSI):\n async def fetch(self): pass")

    plugin_class = find_dsi(f"{module_name}:Plugin")

    assert plugin_class.__module__ == module_name


def test_async_data_module_is_rejected(write_module):
    module_name = write_module("async def convert(source, arguments): pass")

    with pytest.raises(PluginError, match="async def"):
        find_module(f"{module_name}:convert")


@pytest.mark.parametrize(
    "source",
    [ASYNC_SINK, SINK_FACTORY + "Plugin.probe = lambda self, writable: create_sink_class()"],
    ids=["at import", "inside a method"],
)
def test_check_rejects_plugin_with_async_commit(write_module, tmp_path, pki, request, source):
    endpoint = Endpoint(tmp_path / "endpoint", pki)
    plugin_name = f"{write_module(BLOCKING_PLUGIN + source)}:Plugin"
    endpoint.update_config({"export": [endpoint.make_export(dsi=plugin_name)]})
    env = pki.env(None, PYTHONPATH=f"{tmp_path}:{request.config.rootpath}")

    result = run_program(GFTPD, "check", "--config", endpoint.config_file, env=env, check=False)

    assert result.returncode != 0
    assert "Upload.commit is defined with async def" in result.stderr
