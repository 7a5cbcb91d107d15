"""`gftpd dsi test`: runs the conformance suite on a plugin, or on an export of a configuration."""

import argparse
import json
import os
import tomllib
from collections.abc import Sequence
from contextlib import closing
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.config.load import ConfigError, parse_config, parse_endpoint_config, read_config
from gftpd.dsi import DSI, Capability, Command, DSIConfig, ForwardingDSI, GetSpace, Identity, Space
from gftpd.dsi.registry import PluginError, create_dsi
from gftpd.privsep.privileges import find_service_account, switch_account


class _ReadOnlyExport(ForwardingDSI[DSIConfig]):
    """An export without a write grant. The suite must not write to its storage."""

    recv, patch = DSI.recv, DSI.patch

    def __init__(self, options: DSIConfig) -> None:
        super().__init__(options, options.create_dsi())

    def probe(self, writable: bool) -> Sequence[Capability]:
        return self.inner.probe(writable=False)

    def command(self, command: Command) -> Space | None:
        return self.inner.command(command) if isinstance(command, GetSpace) else DSI.command(self, command)


def run_suite(arguments: argparse.Namespace) -> int:
    try:
        import pytest
    except ImportError as error:
        raise PluginError("the conformance suite needs pytest; run: pip install pytest") from error
    pytest_arguments = [argument for argument in arguments.extra_arguments if argument != "--"]
    has_name = bool(pytest_arguments) and not pytest_arguments[0].startswith("-")
    if has_name and not (arguments.config or arguments.export):
        plugin = _create_named_plugin(pytest_arguments.pop(0), arguments.options)
    elif arguments.config and not (has_name or arguments.options):
        plugin = _create_export_plugin(arguments.config, arguments.export)
    else:
        raise PluginError("expected either NAME [-o KEY=VALUE], or --config FILE [--export PATH]")

    class DsiFixture:
        @pytest.fixture
        def dsi(self) -> DSI:
            return plugin

    with closing(plugin):
        try:  # report unreachable storage once, instead of in every test
            session = plugin.init(Identity("conformance"))
            session.stat("/")
            session.destroy()
        except OSError as error:
            raise PluginError(f"cannot reach the storage: {error}") from error
        suite_arguments = [*_get_suite_arguments(), "-k", arguments.selection, *pytest_arguments]
        return int(pytest.main(suite_arguments, plugins=[DsiFixture()]))


def _get_suite_arguments() -> list[str]:
    """Return the pytest arguments that select the suite, and ignore the current project's settings."""
    directory = str(resources.files("gftpd.dsi") / "conformance")
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [
        *("-c", os.devnull, "--rootdir", directory, "--noconftest"),
        *("-p", "no:xdist"),  # its workers would not have the `dsi` fixture
        *("-o", f"cache_dir={cache_home}/gftpd/pytest"),  # for --last-failed
        *("-o", "python_classes=Conformance", os.path.join(directory, "__init__.py")),
        *("-q", "-ra", "--tb=short"),
    ]


def _create_named_plugin(name: str, settings: list[str]) -> DSI:
    try:
        return create_dsi(name, _parse_options(settings))
    except (msgspec.ValidationError, tomllib.TOMLDecodeError, OSError) as error:
        raise PluginError(f"invalid options for {name}: {error}") from error


def _create_export_plugin(config_path: Path, export_path: str | None) -> DSI:
    """Switch to the service account, as the server does, and create the plugin of the selected export."""
    content = read_config(config_path)
    if account := find_service_account(parse_config(content, Config).security):
        switch_account(account)
    export = _select_export(parse_endpoint_config(content).exports, export_path)
    config = DSIConfig(export.dsi, export.options)
    try:
        return config.create_dsi() if export.write else _ReadOnlyExport(config)
    except OSError as error:
        raise PluginError(f"invalid options for export {export.path}: {error}") from error


def _select_export(exports: Sequence[Export], export_path: str | None) -> Export:
    matches = [export for export in exports if export_path in (None, export.path)]
    if len(matches) != 1:
        raise ConfigError(f"--export: expected one of {', '.join(export.path for export in exports)}")
    return matches[0]


def _parse_options(settings: list[str]) -> dict[str, Any]:
    return tomllib.loads("\n".join(map(_convert_to_toml, settings)))


def _convert_to_toml(setting: str) -> str:
    """Return `setting`, with its value quoted unless it is already valid TOML."""
    try:
        tomllib.loads(setting)
    except tomllib.TOMLDecodeError:
        key, separator, value = setting.partition("=")
        return f"{key}{separator}{json.dumps(value, ensure_ascii=False)}"
    return setting
