import os
import random
import re
from contextlib import closing
from pathlib import Path

from tests.support.admin import get_status
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import run_program, wait_until
from tests.support.stream_upload import store_file
from tests.webdav.client import Dav

PLUGIN_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2])}
"""Lets gftpd import the plugins in examples/ and tests/."""


def make_export(path, root=None, **changes):
    """Return an `[[export]]` table for alice and bob. Create `root` if it is given."""
    table = {"path": path, "read": ["alice", "bob"], "write": ["alice", "bob"]}
    if root:
        root.mkdir(parents=True, exist_ok=True)
        table["options"] = {"root": root}
    return table | changes


def sum_file_sizes(root):
    """Return the total that du reports for the apparent sizes of the files below `root`."""
    script = (
        'find "$1" -name ".gftpd-*" -prune -o -type f -print0'
        " | du --apparent-size --bytes --total --count-links --files0-from=- | tail -1"
    )
    return int(run_program("sh", "-c", script, "sh", root).stdout.split()[0])


def get_space(server, export_path):
    return next(export["space"] for export in get_status(server)["exports"] if export["path"] == export_path)


def wait_for_usage(server, export_path, expected_bytes):
    try:
        wait_until(lambda: get_space(server, export_path)["used_bytes"] == expected_bytes, "the usage", 15)
    except Exception:
        used_bytes = get_space(server, export_path)["used_bytes"]
        assert used_bytes == expected_bytes, f"the usage is {used_bytes}, expected {expected_bytes}"


def parse_site_usage(reply):
    """Return the used, free and total bytes."""
    return tuple(map(int, re.search(r"USAGE (\d+) FREE (-?\d+) TOTAL (-?\d+)", reply.text).groups()))


def flip_byte(path, offset, keeps_mtime=True):
    status = path.stat()
    with path.open("r+b") as file:
        [value] = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([value ^ 1]), offset)
    if keeps_mtime:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def run_mixed_load(server, pki, seed, operation_count):
    """Change a few names below /load by both protocols. Return the number of operations that succeeded."""
    generator, dav, success_count = random.Random(seed), Dav(server), 0
    with RawFtpClient.login(server, pki) as ftp, closing(dav.connection):
        ftp.expect("TYPE I", 200)
        operations = (
            lambda: store_file(ftp, f"/{path}", content).code,
            lambda: dav("PUT", path, content).status,
            lambda: ftp.upload(f"APPE /{path}", content).code,
            lambda: ftp.upload(f"ESTO A {generator.randrange(9000)} /{path}", content).code,
            lambda: ftp.command(f"SITE TRNC {len(content)} /{path}").code,
            lambda: ftp.command(f"DELE /{path}").code,
            lambda: dav("DELETE", path).status,
            lambda: dav("MOVE", path, Destination=f"/{target}").status,
            lambda: dav("COPY", path, Destination=f"/{target}").status,
        )
        for _ in range(operation_count):
            path, target = (f"load/{generator.randrange(4)}" for _ in range(2))
            content = bytes(generator.randrange(1, 5000))
            success_count += generator.choice(operations)() < 300
    return success_count
