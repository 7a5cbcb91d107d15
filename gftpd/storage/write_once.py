"""The rules of a write-once export, which allows only new names and changes to provisional files."""

from fnmatch import fnmatchcase

from gftpd.config.exports import Export
from gftpd.dsi import Command, Delete, Denied, Entry, MakeLink, Rename, SetGroup, SetMode, SetTime, Truncate
from gftpd.storage.preconditions import WriteOnceError

ERROR_MESSAGE = "this export is write-once"
FILE_COMMANDS = (Delete, Rename, SetMode, SetGroup, SetTime)
"""The commands that `check_changeable` applies to."""


def has_provisional_name(export: Export, path: str) -> bool:
    name = path.rpartition("/")[2]
    return any(fnmatchcase(name, pattern) for pattern in export.provisional)


def is_published_file(export: Export, path: str, entry: Entry) -> bool:
    """Return True if `entry`, the current entry of `path`, is a regular file that write-once protects."""
    return export.write_once and not (entry.is_dir or entry.link or is_provisional(export, path, entry))


def check_replaceable(export: Export, path: str, entry: Entry | None) -> None:
    """Raise EEXIST if `entry`, the current entry of `path`, is a published file or a directory."""
    if entry and not is_provisional(export, path, entry):
        raise WriteOnceError(ERROR_MESSAGE)


def check_command_type(command: Command) -> None:
    if isinstance(command, Truncate | MakeLink):
        raise Denied(ERROR_MESSAGE)


def check_changeable(export: Export, command: Command, entry: Entry) -> None:
    """Raise unless `entry`, the current entry of `command.path`, is a provisional file."""
    if not is_provisional(export, command.path, entry):
        raise IsADirectoryError if entry.is_dir and isinstance(command, Delete) else Denied(ERROR_MESSAGE)


def is_provisional(export: Export, path: str, entry: Entry) -> bool:
    return not (entry.is_dir or entry.link) and (entry.size == 0 or has_provisional_name(export, path))
