"""Finds the data processing modules of an export, and applies one that is a function to an open file."""

from collections.abc import Iterable
from functools import cache
from typing import cast

from gftpd.config.exports import Export
from gftpd.dsi import Bytes, Filter, Module, Source, Unsupported
from gftpd.dsi.registry import find_module

_find_module_cached = cache(find_module)


def find_filter_class(export: Export, name: str) -> type[Filter] | None:
    """Return the module `name` of `export` if it is a `Filter`, and None if it is a function."""
    module = _find_enabled_module(export, name)
    return module if isinstance(module, type) and issubclass(module, Filter) else None


def find_upload_filter_class(export: Export, name: str) -> type[Filter]:
    if filter_class := find_filter_class(export, name):
        return filter_class
    raise Unsupported("that module applies only to downloads")


def _find_enabled_module(export: Export, name: str) -> Module | type[Filter]:
    enabled_modules = {setting.rpartition(":")[2].lower(): setting for setting in export.modules}
    if name.lower() not in enabled_modules:
        raise Unsupported("this export does not offer that module")
    return _find_module_cached(enabled_modules[name.lower()])


class ModuleSource(Source):
    """The output of a module. It is valid only while the underlying file is unchanged."""

    def __init__(self, file: Source, export: Export, name: str, arguments: str) -> None:
        if find_filter_class(export, name):
            raise Unsupported("a link leads to an export that has another module of that name")
        self._file = file
        self._output = output = cast(Module, _find_enabled_module(export, name))(file, arguments)
        self.size, self.version = output.size, file.version
        self.piece_size, self.read_ahead = output.piece_size, output.read_ahead

    def read(self, offset: int, length: int) -> Iterable[Bytes]:
        return self._output.read(offset, length)

    def verify(self) -> None:
        self._file.verify()
        self._output.verify()

    def close(self) -> None:
        try:
            if self._output is not self._file:
                self._output.close()
        finally:
            self._file.close()
