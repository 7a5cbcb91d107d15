"""Reports the server's state to a service manager, by the sd_notify protocol."""

import os
import socket
import time

from gftpd.runtime.log import log


def notify_service_manager(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            abstract = address.startswith("@")
            message = "\n".join(assignments).encode()
            manager.sendto(message, socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address)
    except OSError as error:
        log("systemd", error=f"cannot notify: {error}")


def notify_reloading() -> None:
    notify_service_manager("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
