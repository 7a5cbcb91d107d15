"""Creates the storage of each server on first use. A protocol's modules are imported only then."""

import errno
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gftpd.client.credentials import CredentialLoader
from gftpd.client.errors import ErrorWithHint
from gftpd.client.location import ServerAddress
from gftpd.client.storage.base import CopyStorage
from gftpd.client.storage.local import LocalStorage
from gftpd.client.tokens import TokenLoader

if TYPE_CHECKING:
    from gftpd.client.pool import SessionPool


@dataclass
class StorageRegistry:
    credentials: CredentialLoader
    tokens: TokenLoader
    timeout: float
    encrypt: bool
    passive: bool
    _storages: dict[ServerAddress, CopyStorage] = field(default_factory=dict)
    _session_pool: "SessionPool | None" = None
    _pid: int = field(default_factory=os.getpid)

    def get_storage(self, server: ServerAddress | None) -> CopyStorage:
        if server is None:
            return LocalStorage()
        if self._pid != os.getpid():  # a forked process must not use its parent's connections
            self._storages, self._pid = {}, os.getpid()
        return self._storages.get(server) or self._storages.setdefault(server, self._create_storage(server))

    def close(self) -> None:
        storages, self._storages = self._storages, {}
        for storage in storages.values():
            storage.close()
        if self._session_pool:
            self._session_pool.close()

    def _create_storage(self, server: ServerAddress) -> CopyStorage:
        if server.is_ftp:
            from gftpd.client.pool import SessionPool
            from gftpd.client.storage.gridftp import GridFtpStorage

            if self._session_pool is None:
                self._session_pool = SessionPool(self.credentials, self.timeout, self.encrypt, self.passive)
            return GridFtpStorage(self._session_pool, server)
        if server.scheme == "s3":
            try:
                from gftpd.client.storage.s3 import S3Storage
            except ModuleNotFoundError as error:
                message = f"s3:// needs {error.name}; run: pip install 'gftpd[s3]'"
                raise ErrorWithHint(message, errno.ENOTSUP) from None
            return S3Storage(server.host, self.timeout, requires_tls=self.encrypt)
        from gftpd.client.storage.http import HttpStorage
        from gftpd.client.storage.http_client import UserHttpClient

        if self.encrypt and not server.uses_tls:
            raise ErrorWithHint("the data cannot be encrypted; use davs://")
        return HttpStorage(UserHttpClient(server, self.credentials, self.tokens, self.timeout))
