"""A listening port of the front end, which can be closed and opened again."""

from typing import Any

from twisted.internet.error import CannotListenError

from gftpd.config.load import ConfigError
from gftpd.frontend.reactor_utils import reactor
from gftpd.wire.addresses import Address, parse_host_and_port

_BACKLOG = 4096


class TcpListener:
    def __init__(self, key: str, setting: str, factory: object) -> None:
        """Listen on `setting`, the value of the configuration key `key`."""
        self.address = parse_host_and_port(setting)
        self._key, self._factory = key, factory
        self._port: Any = None
        self.open()

    def open(self) -> None:
        """Listen, on the same port as before. Raise ConfigError if it cannot be bound."""
        if self._port is None:
            host, port = self.address
            try:
                self._port = reactor.listenTCP(port, self._factory, backlog=_BACKLOG, interface=host)
            except CannotListenError as error:
                raise ConfigError(
                    f"{self._key}: cannot listen on {self.address}: {error.socketError}"
                ) from None
            self.address = Address(host, self._port.getHost().port)

    async def close(self) -> None:
        port, self._port = self._port, None
        if port:
            await port.stopListening()
