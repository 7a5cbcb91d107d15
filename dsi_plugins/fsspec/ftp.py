"""A connection to an FTP store, with its own metadata requests.

fsspec's `info` lists the parent directory, and its `ls` reports a failed listing as empty.
"""

import errno
import ftplib
import posixpath
import re
import select
import time
from contextlib import suppress
from typing import IO, cast

from fsspec import AbstractFileSystem
from fsspec.implementations.ftp import FTPFile

from dsi_plugins.fsspec.connections import FileSystemConnection
from dsi_plugins.fsspec.errors import FtpActionNotTakenError, make_os_error
from dsi_plugins.fsspec.versions import Info
from gftpd.dsi import Failure

_UPLOAD_BLOCK_BYTES = 8 << 20
"""The size of an upload block, which fsspec sends with its own REST and STOR."""
_DIRECTORY_TYPES = ("dir", "cdir", "pdir")


class FtpConnection(FileSystemConnection):
    unsafe_characters = re.compile(rf"{FileSystemConnection.unsafe_characters.pattern}| $| /")
    """Some servers also strip trailing spaces from a command."""

    def __init__(self, fs: AbstractFileSystem, root: str) -> None:
        super().__init__(fs, root)
        self._has_mlst = False
        with suppress(ftplib.error_perm):
            self._has_mlst = "MLST" in self._ftp.sendcmd("FEAT").upper()

    @property
    def _ftp(self) -> ftplib.FTP:
        return cast(ftplib.FTP, self.fs.ftp)  # fsspec replaces it when it reconnects

    def is_usable(self) -> bool:
        """Return False if the session is broken, or has pending input because the server closed it."""
        if not (super().is_usable() and self._ftp.sock):
            return False
        poller = select.poll()
        poller.register(self._ftp.sock, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        self._ftp.close()

    def get_info(self, location: str) -> Info:
        try:
            with self.track_errors():
                facts = self._run_mlst(location) if self._has_mlst else self._query_facts(location)
        except FtpActionNotTakenError:
            raise make_os_error(errno.ENOENT) from None
        return _make_info(location, facts)

    def open(self, location: str, mode: str) -> IO[bytes]:
        size = self.get_info(location)["size"] if mode == "rb" else None
        file = FTPFile(self.fs, location, mode, _UPLOAD_BLOCK_BYTES, cache_type="none", size=size)
        return cast(IO[bytes], file)

    def set_mtime(self, location: str, mtime: int) -> None:
        try:
            self._ftp.voidcmd(f"MFMT {time.strftime('%Y%m%d%H%M%S', time.gmtime(mtime))} {location}")
        except ftplib.error_perm:
            super().set_mtime(location, mtime)

    def _list_children(self, location: str) -> list[Info]:
        if self._has_mlst:
            return [
                _make_info(self.join_location(location, name), facts)
                for name, facts in self._ftp.mlsd(location)
                if name not in (".", "..") and facts.get("type", "").lower() not in ("cdir", "pdir")
            ]
        names = {posixpath.basename(name) for name in self._ftp.nlst(location)} - {".", ".."}
        return [info for name in names if (info := self.find_info(self.join_location(location, name)))]

    def _run_mlst(self, location: str) -> dict[str, str]:
        lines = self._ftp.sendcmd(f"MLST {location}").split("\n")
        if len(lines) < 3:
            raise Failure("the store's MLST reply contains no facts")
        facts = lines[1].removeprefix("250-").lstrip().partition(" ")[0].split(";")
        return {name.lower(): value for name, _, value in (fact.partition("=") for fact in facts)}

    def _query_facts(self, location: str) -> dict[str, str]:
        """Return the facts from CWD, SIZE and MDTM. The times in a LIST have no seconds."""
        with suppress(ftplib.error_perm):
            self._ftp.cwd(location)
            return {"type": "dir"}
        self._ftp.voidcmd("TYPE I")
        facts = {"type": "file", "size": self._ftp.sendcmd(f"SIZE {location}")[4:].strip()}
        with suppress(ftplib.error_perm):
            facts["modify"] = self._ftp.sendcmd(f"MDTM {location}")[4:].strip()
        return facts


def _make_info(location: str, facts: dict[str, str]) -> Info:
    entry_type = facts.get("type", "").lower()
    return {
        "name": location,
        "type": "directory" if entry_type in _DIRECTORY_TYPES else entry_type,
        "size": int(facts["size"]) if "size" in facts else None,
        "modify": facts.get("modify"),
        "unique": facts.get("unique"),
    }
