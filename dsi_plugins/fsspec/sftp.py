"""A connection to an SFTP store, which uses OpenSSH's extensions for durability."""

import errno
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import IO, cast

from fsspec import AbstractFileSystem

from dsi_plugins.fsspec.connections import FileSystemConnection, SmallFile
from dsi_plugins.fsspec.errors import make_os_error
from dsi_plugins.fsspec.sftp_file import FSYNC, OPEN_FLAGS, SftpFile
from dsi_plugins.fsspec.sftp_protocol import (
    HAS_MODE,
    HAS_OWNER,
    HAS_TIMES,
    Attributes,
    Reply,
    Request,
    RequestType,
    SftpSession,
)
from dsi_plugins.fsspec.ssh import MAX_PACKET_BYTES, TIMEOUT_SECONDS
from dsi_plugins.fsspec.versions import Info, make_version
from gftpd.dsi import Denied, raise_if_lock_lost

_DEFAULT_REQUEST_BYTES, _MAX_REQUEST_BYTES = 32 << 10, MAX_PACKET_BYTES // 2


class SftpConnection(FileSystemConnection):
    is_posix = True
    unsafe_characters = re.compile(r"[\x00\ud800-\udfff]")  # names are UTF-8

    def __init__(self, fs: AbstractFileSystem, root: str) -> None:
        self._channel = fs.ftp.get_channel()
        self._channel.settimeout(TIMEOUT_SECONDS)
        self._session = SftpSession(self._channel)
        self._run_request = self._session.run_request
        super().__init__(fs, self._query_name(RequestType.REALPATH, root or "."))
        self._request_size = self._query_request_size()

    def is_usable(self) -> bool:
        return super().is_usable() and not (self._channel.closed or self._session.is_interrupted)

    def close(self) -> None:
        self.fs.client.close()

    def get_info(self, location: str) -> Info:
        """Return the metadata of `location`, including its mode, without following a link."""
        return _make_info(location, self._run_request(RequestType.LSTAT, location).read_attributes())

    def find_infos(self, locations: Sequence[str]) -> Iterator[Info | None]:
        replies = self._session.run_pipeline(*[(RequestType.LSTAT, location) for location in locations])
        return map(_decode_optional_info, locations, replies)

    def read_small_file(self, location: str, size: int, read_count: int) -> SmallFile | None:
        if size > self._request_size:
            return None
        handle = self._run_request(RequestType.OPEN, location, OPEN_FLAGS["rb"], 0).read_bytes()
        reads: list[Request] = [(RequestType.READ, handle, 0, 0, size)] * read_count if size else []
        *read_replies, info_reply, _ = self._session.run_pipeline(
            *reads, (RequestType.LSTAT, location), (RequestType.CLOSE, handle)
        )
        with suppress(EOFError):
            contents = [reply.check_status().read_bytes() for reply in read_replies] or [b""]
            if all(len(content) == size for content in contents):
                return SmallFile(contents, _decode_optional_info(location, info_reply))
        return None

    def publish_new_file(
        self, file: IO[bytes], location: str, target: str, size: int, replace: bool
    ) -> Info | None:
        sftp_file = cast(SftpFile, file)
        sync_reply, staged_reply, target_reply, directory_reply = self._session.run_pipeline(
            (*FSYNC, sftp_file.handle or b""),
            (RequestType.LSTAT, location),
            (RequestType.LSTAT, target),
            (RequestType.OPEN, posixpath.dirname(target), OPEN_FLAGS["rb"], 0),
        )
        directory_handle = directory_reply.check_status().read_bytes()
        with ExitStack() as stack:
            stack.callback(self._session.send_without_reply, RequestType.CLOSE, directory_handle)
            sftp_file.wait_for_writes()
            sync_reply.check_status()
            info = _decode_optional_info(location, staged_reply)
            if not info or info["size"] != size or _decode_optional_info(target, target_reply):
                return None
            raise_if_lock_lost()
            stack.pop_all()
        _, rename_reply, sync_reply, _ = self._session.run_pipeline(
            (RequestType.CLOSE, sftp_file.detach_handle()),
            _build_rename_request(location, target, replace),
            (*FSYNC, directory_handle),
            (RequestType.CLOSE, directory_handle),
        )
        self._check_rename_reply(rename_reply, target, replace)
        sync_reply.check_status()
        return info

    def get_version(self, info: Info) -> str:
        return _make_version(info["size"], info["mtime"])

    def read_link(self, location: str) -> str:
        if not stat.S_ISLNK(self.get_info(location)["mode"]):
            raise Denied("this storage serves no special files")
        return self._query_name(RequestType.READLINK, location)

    def open(self, location: str, mode: str) -> IO[bytes]:
        return cast(IO[bytes], SftpFile(self._session, location, mode, self._request_size))

    def sync_file(self, file: IO[bytes]) -> None:
        cast(SftpFile, file).sync()

    def sync_directory(self, location: str) -> None:
        with self.open(location, "rb") as directory:
            self.sync_file(directory)

    def copy_permissions(self, location: str, old_info: Info) -> None:
        with suppress(PermissionError):  # the account is not a member of that group
            self._run_request(
                RequestType.SETSTAT, location, HAS_OWNER, self.get_info(location)["uid"], old_info["gid"]
            )
        self._run_request(RequestType.SETSTAT, location, HAS_MODE, old_info["mode"] & 0o777)

    def set_mtime(self, location: str, mtime: int) -> None:
        self._run_request(RequestType.SETSTAT, location, HAS_TIMES, mtime, mtime)

    def delete_file(self, location: str) -> None:
        with self.track_errors():
            self._run_request(RequestType.REMOVE, location)

    def make_directory(self, location: str) -> None:
        self._run_request(RequestType.MKDIR, location, HAS_MODE, 0o777)

    def remove_directory(self, location: str) -> None:
        self._run_request(RequestType.RMDIR, location)

    def rename(self, location: str, target: str, replace: bool) -> None:
        [reply] = self._session.run_pipeline(_build_rename_request(location, target, replace))
        self._check_rename_reply(reply, target, replace)

    def _check_rename_reply(self, reply: Reply, target: str, replace: bool) -> None:
        try:
            reply.check_status()
        except OSError as error:
            raise (make_os_error(errno.EEXIST) if not replace and self.find_info(target) else error) from None

    def _list_children(self, location: str) -> list[Info]:
        handle, infos = self._run_request(RequestType.OPENDIR, location).read_bytes(), []
        try:
            while True:
                reply = self._run_request(RequestType.READDIR, handle)
                for _ in range(reply.read_int()):
                    name, _long_name, attributes = (
                        reply.read_text(),
                        reply.read_bytes(),
                        reply.read_attributes(),
                    )
                    if name not in (".", ".."):
                        infos.append(_make_info(self.join_location(location, name), attributes))
        except EOFError:
            return infos
        finally:
            self._session.send_without_reply(RequestType.CLOSE, handle)

    def _query_name(self, request_type: RequestType, location: str) -> str:
        reply = self._run_request(request_type, location)
        reply.read_int()  # the number of names, which is 1
        return reply.read_text()

    def _query_request_size(self) -> int:
        try:
            limits = self._run_request(RequestType.EXTENDED, "limits@openssh.com")
        except (TimeoutError, ConnectionError):
            raise
        except OSError:
            return _DEFAULT_REQUEST_BYTES
        _packet, read, write = (limits.read_int(8) for _ in range(3))
        return min(read or _DEFAULT_REQUEST_BYTES, write or _DEFAULT_REQUEST_BYTES, _MAX_REQUEST_BYTES)


def _build_rename_request(location: str, target: str, replace: bool) -> Request:
    if replace:
        return RequestType.EXTENDED, "posix-rename@openssh.com", location, target
    return RequestType.RENAME, location, target  # SSH_FXP_RENAME never replaces


def _decode_optional_info(location: str, reply: Reply) -> Info | None:
    try:
        return _make_info(location, reply.check_status().read_attributes())
    except FileNotFoundError:
        return None


@lru_cache(256)  # a download needs it three times
def _make_version(size: int | None, mtime: datetime) -> str:
    return make_version({"size": size, "mtime": mtime})


def _make_info(location: str, attributes: Attributes) -> Info:
    return {
        "name": location,
        "type": {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}.get(stat.S_IFMT(attributes.mode)),
        "size": attributes.size,
        "mtime": datetime.fromtimestamp(attributes.mtime, UTC),
        "mode": attributes.mode,
        "uid": attributes.uid,
        "gid": attributes.gid,
    }
