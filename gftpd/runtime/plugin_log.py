"""Writes what plugins log with the `logging` module, under `gftpd.plugin`, to the endpoint's log."""

import logging

from gftpd.runtime.log import log, log_bug

_LOGGER_NAME = "gftpd.plugin"


class _PluginLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log("plugin", plugin=record.name.removeprefix(f"{_LOGGER_NAME}."), error=record.getMessage())
        if record.exc_info and (error := record.exc_info[1]):
            log_bug(error)


_HANDLER = _PluginLogHandler(logging.WARNING)


def capture_plugin_log() -> None:
    logger = logging.getLogger(_LOGGER_NAME)
    logger.addHandler(_HANDLER)
    logger.propagate = False
