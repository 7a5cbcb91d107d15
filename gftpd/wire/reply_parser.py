"""Parses replies for the client: framing, errno, addresses and markers."""

import errno
import os
import re

from gftpd.wire.addresses import Address, parse_address
from gftpd.wire.control_codec import LineBuffer, Reply, decode
from gftpd.wire.errors import get_error_response

_MAX_LINE_BYTES = 256 << 20
"""One protected line may hold a whole listing."""
_FIRST_LINE = re.compile(r"([1-6][0-9]{2})(?:([ -])(.*))?", re.DOTALL)
_ADDRESS = re.compile(r"[0-9]+(?:,[0-9]+){5}|\|[12]?\|[^|]*\|[0-9]+\|")
_STRIPE_INDEX = re.compile(r"Stripe Index: *([0-9]{1,9})")
_STRIPE_BYTES = re.compile(r"Stripe Bytes Transferred: *([0-9]{1,19})")
_STORAGE_ERRNOS = (
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST),
    *(errno.ENOTEMPTY, errno.ENAMETOOLONG, errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
)
_TRANSFER_ERRNOS = (
    errno.EBUSY,
    errno.ESTALE,
    errno.ERANGE,
    errno.EBADMSG,
    errno.ENOTCONN,
    errno.ECONNABORTED,
)
_ERRNOS_BY_REPLY_CODE = {
    500: errno.ENOTSUP,
    502: errno.ENOTSUP,
    504: errno.ENOTSUP,
    530: errno.EACCES,
    554: errno.ERANGE,
}


class ReplyLineBuffer:
    """Splits a byte stream into lines of bounded length."""

    def __init__(self) -> None:
        self._lines = LineBuffer()

    def feed(self, data: bytes) -> list[str]:
        return list(map(decode, self._lines.feed(data, _MAX_LINE_BYTES)))


class ReplyAssembler:
    def __init__(self) -> None:
        self._incomplete_reply: Reply | None = None
        self._body: list[str] = []

    def add_line(self, line: str) -> Reply | None:
        """Return the reply that `line` completes, or None."""
        if self._incomplete_reply is None:
            if not (match := _FIRST_LINE.fullmatch(line)):
                raise ValueError(f"expected an FTP reply, got {line[:60]!r}")
            reply = Reply(int(match[1]), match[3] or "")
            if match[2] != "-":
                return reply
            self._incomplete_reply, self._body = reply, []
        elif line.startswith(f"{self._incomplete_reply.code} "):
            reply, self._incomplete_reply = self._incomplete_reply, None
            return reply._replace(body=self._body)
        else:
            self._body.append(line.removeprefix(f"{self._incomplete_reply.code}-").removeprefix(" "))
        return None


def get_reply_text(reply: Reply) -> str:
    """Return the text of `reply` on one line. For a Globus error, return only its error string."""
    for line in reply.body:
        if line.startswith("GridFTP-Error-String: "):
            return line.partition(" ")[2]
    return " ".join(" ".join([reply.text, *reply.body]).split())


def parse_errno(reply: Reply) -> int:
    """Derive an errno from the text of `reply`, or else from its code, which varies among servers."""
    message = get_reply_text(reply)
    for code in (*_STORAGE_ERRNOS, *_TRANSFER_ERRNOS):
        if message.startswith(get_error_response(code).message):
            return code
    for code in _STORAGE_ERRNOS:
        if os.strerror(code) in message:
            return code
    if message.startswith("Command failed"):  # how the Globus server reports a broken data connection
        return errno.ECONNABORTED
    return _ERRNOS_BY_REPLY_CODE.get(reply.code, errno.EAGAIN if reply.code < 500 else errno.EIO)


def parse_addresses(reply: Reply, host: str) -> list[Address]:
    """Return the addresses in a PASV, EPSV or SPAS reply. `host` replaces a missing host."""
    addresses = [
        parse_address(text.replace("|||", f"|2|{host}|"))
        for text in _ADDRESS.findall(" ".join([reply.text, *reply.body]))
    ]
    if not addresses:
        raise ValueError("the reply contains no address")
    return [address._replace(host=host) if address.host == "0.0.0.0" else address for address in addresses]


def parse_stripe_progress(marker: Reply) -> tuple[int, int]:
    """Return the stripe index and the byte count of a performance marker."""
    text = "\n".join(marker.body)
    stripe, byte_count = _STRIPE_INDEX.search(text), _STRIPE_BYTES.search(text)
    return int(stripe[1]) if stripe else 0, int(byte_count[1]) if byte_count else 0
