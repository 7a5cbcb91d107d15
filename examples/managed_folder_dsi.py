"""`folder_dsi` with commands: directories, delete, rename, and cleanup after a crash."""

import os
from pathlib import Path

from examples.folder_dsi import Folder
from gftpd.dsi import Command, Delete, DiscardStage, MakeDirectory, RemoveDirectory, Rename, Space


class ManagedFolder(Folder):
    def command(self, command: Command) -> Space | None:
        path = Path(self.options.root + command.path)
        match command:
            case MakeDirectory():
                path.mkdir()
            case RemoveDirectory():
                path.rmdir()
            case Delete():
                path.unlink()
            case Rename(target=target, replace=replace):
                _rename_path(path, Path(self.options.root + target), replace)
            case DiscardStage(stage=stage):
                path.with_name(stage).unlink(missing_ok=True)
                return None
            case _:
                return super().command(command)
        _sync_directory(path.parent)
        return None


def _rename_path(path: Path, target: Path, replace: bool) -> None:
    if replace:
        path.replace(target)
    else:
        os.link(path, target)  # unlike a rename, it fails if the target exists
        path.unlink()
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
