"""The session of an identity without a delegated proxy, on an export with `delegated = true`."""

from contextlib import suppress
from typing import NoReturn

from dsi_plugins.webdav.dav_client import DavClient
from gftpd.dsi import DSI, Capability, Denied, Entry


class ProbeOnlySession(DSI):
    """Rejects everything but `stat("/")`, with which the server checks that the store is reachable."""

    def __init__(self, dav: DavClient) -> None:
        super().__init__(dav.http.options)
        self._dav = dav

    def stat(self, path: str) -> Entry:
        if path != "/":
            self._reject_operation()
        with suppress(Denied):
            self._dav.find_resource(path)
        return Entry("", is_dir=True)

    def probe(self, writable: bool) -> list[Capability]:
        return [Capability("uploads", None, "tested at the first write with a delegated proxy")]

    def _reject_operation(self, *_: object, **__: object) -> NoReturn:
        raise Denied("this export requires a delegated credential")

    listdir = send = recv = command = _reject_operation
