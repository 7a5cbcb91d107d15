"""An upload in MODE E that a test controls block by block. Shares no code with gftpd."""

import contextlib
import re

from tests.support.ftp_client import parse_addresses
from tests.support.mode_e_blocks import encode_block, encode_last_block


def merge_ranges(ranges):
    merged_ranges = []
    for start, end in sorted(ranges):
        if merged_ranges and start <= merged_ranges[-1][1]:
            start, earlier_end = merged_ranges.pop()
            end = max(end, earlier_end)
        merged_ranges.append((start, end))
    return merged_ranges


def get_missing_ranges(ranges, size):
    boundaries = [0, *(boundary for byte_range in merge_ranges(ranges) for boundary in byte_range), size]
    return [(start, end) for start, end in zip(boundaries[::2], boundaries[1::2], strict=True) if start < end]


def count_range_bytes(ranges):
    return sum(end - start for start, end in ranges)


def format_ranges(ranges):
    return ",".join(f"{start}-{end}" for start, end in ranges)


def parse_restart_markers(text):
    """Return the merged byte ranges of all restart markers in `text`."""
    range_lists = " ".join(re.findall(r"111 Range Marker ([\d,-]+)", text))
    return merge_ranges((int(start), int(end)) for start, end in re.findall(r"(\d+)-(\d+)", range_lists))


class ModeEUpload:
    """Sends the command `line` immediately, after ALLO for `size` and REST for `restart_ranges`."""

    def __init__(self, ftp, line, size=None, restart_ranges=(), *, striped=False, connect=True):
        self.ftp, self.acknowledged_ranges = ftp, []
        ftp.expect("MODE E", 200)
        self.addresses = parse_addresses(ftp.expect("SPAS", 229) if striped else ftp.expect("PASV", 227))
        self.data = [ftp.connect(address) for address in self.addresses] if connect else []
        if size is not None:
            ftp.expect(f"ALLO {size}", 200)
        if restart_ranges:
            ftp.expect(f"REST {format_ranges(restart_ranges)}", 350)
        ftp.send(line)

    def send(self, content, *ranges, stripe=0):
        """Send `ranges` of `content`, or all of it if none is given."""
        with contextlib.suppress(ConnectionError):  # the reply gives the cause
            for start, end in ranges or [(0, len(content))]:
                self.data[stripe].sendall(encode_block(content[start:end], start))
        return self

    def wait_for_marker(self, *ranges):
        while merge_ranges([*self.acknowledged_ranges, *ranges]) != self.acknowledged_ranges:
            assert (reply := self._read_reply()).code < 200, reply
        return self

    def finish_upload(self):
        for connection in self.data:
            with contextlib.suppress(ConnectionError):
                connection.sendall(encode_last_block(eod_count=1))
        return self.read_final_reply()

    def disconnect_data(self):
        for connection in self.data:
            connection.close()
        return self.read_final_reply()

    def read_final_reply(self):
        while (reply := self._read_reply()).code < 200:
            pass
        return reply

    def _read_reply(self):
        reply = self.ftp.read_reply()
        self.acknowledged_ranges = merge_ranges(
            [*self.acknowledged_ranges, *parse_restart_markers(reply.lines[0])]
        )
        return reply
