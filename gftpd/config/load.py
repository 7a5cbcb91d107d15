"""Parses a configuration file, and reports each error with its key and line."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.dsi import SiteCommand
from gftpd.dsi.registry import PluginError, find_dsi, find_module, list_site_commands, parse_options

T = TypeVar("T")

_KEY_PREFIX = re.compile(r"(?:(?P<path>[\w.\[\]]+): )?(?:unknown key `(?P<unknown_key>[^`]*)`)?")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


class ConfigError(Exception):
    """A setting is invalid, or names a resource that cannot be used."""


@contextmanager
def wrap_config_errors(key: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert a validation error, or an exception in `error_types`, to a ConfigError for `key`."""
    try:
        yield
    except msgspec.ValidationError as error:
        message, _, relative_path = str(error).partition(" - at `$")
        key_path = f"{key}{relative_path.rstrip('`')}".strip(".")
        message = re.sub(r"Object contains unknown field", "unknown key", message)
        message = re.sub(r"Object missing required field (.*)", r"required key \1 is missing", message)
        # A message from `__post_init__` starts with its key.
        if key_path and re.match(r"[a-z_]+(\.\w+|\[\d+\])*: ", message):
            raise ConfigError(f"{key_path}.{message}") from None
        raise ConfigError(f"{key_path}: {message}" if key_path else message) from None
    except error_types as error:
        raise ConfigError(f"{key}: {error}") from None


def read_config(path: Path) -> bytes:
    with wrap_config_errors("--config", OSError):
        return path.read_bytes()


def parse_config(content: bytes, config_type: type[T]) -> T:
    """Parse and validate the TOML in `content` as `config_type`. Raise ConfigError if it is invalid."""
    text = _decode_text(content)
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"the file is not valid TOML: {error}{_describe_no_break_space(text)}") from None
    with _append_line_number(content), wrap_config_errors(""):
        return msgspec.convert(tables, config_type)


def parse_endpoint_config(content: bytes) -> Config:
    """Parse an endpoint's configuration, and load each export's plugin to validate its options."""
    config = parse_config(content, Config)
    with _append_line_number(content):
        for index, export in enumerate(config.exports):
            with wrap_config_errors(f"export[{index}].dsi", PluginError):
                plugin = find_dsi(export.dsi)
            with wrap_config_errors(f"export[{index}].options", PluginError):
                list_site_commands(plugin, parse_options(plugin, export.options))
            with wrap_config_errors(f"export[{index}].modules", PluginError):
                for name in export.modules:
                    find_module(name)
        check_node_count(config)
    return config


def load_site_commands(exports: Iterable[Export]) -> dict[str, dict[str, SiteCommand]]:
    """Return the plugins' SITE commands by name and then by export path. Performs blocking I/O."""
    commands: dict[str, dict[str, SiteCommand]] = {}
    for export in exports:
        plugin = find_dsi(export.dsi)
        for command in list_site_commands(plugin, parse_options(plugin, export.options)):
            commands.setdefault(command.name, {})[export.path] = command
    return commands


def check_node_count(config: Config) -> None:
    """Raise ConfigError if `config` allows several nodes, and an export's storage cannot be shared."""
    if config.nodes.local == 1 and not (config.nodes.listen or config.cluster.database):
        return
    for index, export in enumerate(config.exports):
        plugin = find_dsi(export.dsi)
        if plugin.is_process_local(parse_options(plugin, export.options)):
            raise ConfigError(
                f"export[{index}].options: this storage exists only inside one process, so each data "
                "node would have its own files; start gftpd with nodes.local = 1 and without nodes.listen"
                " or cluster.database"
            )


def _decode_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"the file is not UTF-8 text: {error.reason} (line {line_number})") from None


def _describe_no_break_space(text: str) -> str:
    """Return a hint for the first non-breaking space, which text pasted from a web page often contains."""
    before, found, _ = text.partition(_NO_BREAK_SPACE)
    line_number = before.count("\n") + 1
    return f"; line {line_number} contains a non-breaking space" if found else ""


@contextmanager
def _append_line_number(content: bytes) -> Iterator[None]:
    """Append to a ConfigError the line of its key or, if the key is absent, of the enclosing table."""
    try:
        yield
    except ConfigError as error:
        prefix = _KEY_PREFIX.match(str(error))
        assert prefix
        names = re.findall(r"\w+", prefix["path"] or "")
        key_path = [int(name) if name.isdecimal() else name for name in names]
        key_path += filter(None, [prefix["unknown_key"]])
        lines = re.split(r"(?<=\n)", _decode_text(content))
        while key_path:
            if line_number := _find_line_number(lines, key_path):
                raise ConfigError(f"{error} (line {line_number})") from None
            key_path.pop()
        raise


def _find_line_number(lines: list[str], key_path: list[str | int]) -> int | None:
    """Return the first line of the statement that defines `key_path`, if there is one.

    tomllib records no positions, so this bisects for the shortest prefix of the file that has the key.
    """

    def is_defined_by_line(last_index: int) -> bool:
        for line_count in range(last_index + 1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):  # The prefix ends inside a multi-line value.
                return _has_key(tomllib.loads("".join(lines[:line_count])), key_path)
        return False

    index = bisect_left(range(len(lines)), True, key=is_defined_by_line)
    return index + 1 if index < len(lines) else None


def _has_key(value: Any, key_path: list[str | int]) -> bool:
    try:
        for key in key_path:
            value = value[key]
    except (LookupError, TypeError):
        return False
    return True
