"""Finds plugins by entry point or as `module:name`, and imports them on first use."""

import re
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import msgspec

from gftpd.dsi.blocking import AsyncMethodError, is_async
from gftpd.dsi.data_types import Options, SiteCommand
from gftpd.dsi.filters import Filter
from gftpd.dsi.interface import DSI, Module

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

DSI_GROUP = "gftpd.dsi"
MODULE_GROUP = "gftpd.modules"


class PluginError(Exception):
    """A plugin cannot be loaded. The message gives the cause."""


class PluginCodeError(PluginError):
    """The plugin's own code raised `__cause__`, so its author needs that traceback."""


class DSIConfig(Options, frozen=True):
    """A table with the keys `dsi` and `options`, as the option of a plugin that wraps another.

    Both are validated with the outer options, so that an error names its key and line.
    """

    dsi: str
    options: dict[str, Any] = {}  # noqa: RUF012  (msgspec copies it)

    def __post_init__(self) -> None:
        try:
            self._resolve_plugin()
        except msgspec.ValidationError as error:
            message, _, key_path = str(error).partition(" - at `$")
            raise ValueError(f"options{key_path.rstrip('`')}: {message}") from None
        except PluginCodeError:
            raise
        except PluginError as error:
            raise ValueError(f"dsi: {error}") from None

    def create_dsi(self) -> DSI:
        """Return a new instance. The caller closes it."""
        return create_dsi(self.dsi, self.options)

    def is_process_local(self) -> bool:
        plugin, options = self._resolve_plugin()
        return plugin.is_process_local(options)

    def get_site_commands(self) -> Sequence[SiteCommand]:
        plugin, options = self._resolve_plugin()
        return plugin.get_site_commands(options)

    def _resolve_plugin(self) -> tuple[type[DSI], Options]:
        plugin = find_dsi(self.dsi)
        return plugin, parse_options(plugin, self.options)


def get_entry_points(group: str) -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import, and the client needs no entry point

    return {entry_point.name: entry_point for entry_point in entry_points(group=group)}


def find_dsi(name: str) -> type[DSI]:
    plugin_class = _load_entry_point(DSI_GROUP, name)
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, DSI)):
        raise PluginError(f"{name} is not a subclass of gftpd.dsi.DSI")
    return plugin_class


def find_module(name: str) -> Module | type[Filter]:
    module = _load_entry_point(MODULE_GROUP, name)
    if is_async(module):
        raise PluginError(
            f"cannot load {name}: it is defined with async def, but must be a blocking function"
        )
    return cast(Module, module)


def parse_options(plugin: type[DSI], options: dict[str, Any]) -> Options:
    """Convert `options` to `plugin.options_type`. Raise `msgspec.ValidationError`, which names the key."""
    try:
        return msgspec.convert(options, plugin.options_type)
    except (msgspec.ValidationError, PluginError):
        raise
    except Exception as error:
        raise PluginCodeError(f"{plugin.__name__}.options_type raised {error!r}") from error


def list_site_commands(plugin: type[DSI], options: Options) -> list[SiteCommand]:
    """Return the plugin's SITE commands. Raise `PluginError` if a client could not send one of them."""
    try:
        commands = list(plugin.get_site_commands(options))
        for command in commands:
            if not re.fullmatch("[A-Z0-9_-]+", command.name) or command.argument_count < 0:
                raise PluginError(f"{command} needs an upper-case word as name, and argument_count >= 0")
    except PluginError:
        raise
    except Exception as error:
        raise PluginCodeError(f"{plugin.__name__}.get_site_commands raised {error!r}") from error
    return commands


def create_dsi(name: str, options: dict[str, Any]) -> DSI:
    """Return a new instance of the plugin `name`, an entry point or `module:Class`. The caller closes it.

    Raise `PluginError` if it cannot be loaded, and `ValueError` if `options` are invalid.
    """
    plugin = find_dsi(name)
    return plugin(parse_options(plugin, options))


def _load_entry_point(group: str, name: str) -> object:
    from importlib.metadata import EntryPoint, metadata

    entry_point = EntryPoint(name, name, group) if ":" in name else get_entry_points(group).get(name)
    if entry_point is None:
        raise PluginError(
            f"there is no plugin {name!r}; installed: {', '.join(sorted(get_entry_points(group)))}"
        )
    try:
        return entry_point.load()
    except AsyncMethodError as error:
        raise PluginError(f"cannot load {name}: {error}") from error
    except Exception as error:
        if isinstance(error, ImportError) and name in (metadata("gftpd").get_all("Provides-Extra") or ()):
            raise PluginError(f"cannot load {name}: {error}; run: pip install 'gftpd[{name}]'") from error
        # If no module body was running, `name` itself is wrong.
        frame_names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) or "<module>" in frame_names:
            raise PluginCodeError(f"cannot load {name}: {type(error).__name__}: {error}") from error
        raise PluginError(f"cannot load {name}: {error}") from error
