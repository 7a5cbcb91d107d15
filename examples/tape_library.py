#!/usr/bin/env python3
"""A simulated tape library with mount delays: the three site commands of the `hsm` plugin.

    tape_library.py archive|recall|remove LIBRARY [--drives N] [--mount-seconds S]

A cartridge is a subdirectory of LIBRARY, and a drive is a lock file. The client's `ArchiveMetadata`
selects the cartridge, so that files with equal collocation hints are recalled with one mount.
"""

import argparse
import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CARTRIDGE_COUNT = 16
DRIVE_POLL_SECONDS = 0.05

Request = dict[str, Any]


def select_cartridge(request: Request) -> str:
    """Return the cartridge that holds the file, or else the one for its hints or its directory."""
    if request["location"]:
        return str(request["location"])
    metadata = request.get("metadata")
    hints = metadata.get("collocation_hints") if isinstance(metadata, dict) else None
    group = json.dumps(hints or os.path.dirname(request.get("path", "")), sort_keys=True)
    return f"T{hashlib.sha256(group.encode()).digest()[0] % CARTRIDGE_COUNT:03}"


@contextmanager
def mount_cartridge(library: Path, drive_count: int, mount_seconds: float) -> Iterator[None]:
    """Wait for a free drive and for the mount, and hold the drive during the block."""
    while True:
        for index in range(drive_count):
            with (library / f"drive-{index}.lock").open("w") as drive:
                try:
                    fcntl.flock(drive, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                time.sleep(mount_seconds)
                yield
                return
        time.sleep(DRIVE_POLL_SECONDS)


def flush_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def archive_file(request: Request, cartridge: Path) -> None:
    """Return only when the copy is verified and durable, since the buffer's copy may then be evicted."""
    cartridge.mkdir(exist_ok=True)
    partial_path = cartridge / f"{request['id']}.partial"
    shutil.copyfile(request["file"], partial_path)
    with partial_path.open("rb") as copy:
        if hashlib.file_digest(copy, "sha256").hexdigest() != request["sha256"]:
            raise OSError(0, "the copy on tape has another SHA-256")
    flush_path(partial_path)
    partial_path.rename(cartridge / request["id"])
    flush_path(cartridge)
    flush_path(cartridge.parent)


def recall_file(request: Request, cartridge: Path) -> None:
    shutil.copyfile(cartridge / request["id"], request["file"])


def remove_file(request: Request, library: Path) -> None:
    """Search by id: a file that was deleted during an interrupted archive has no location."""
    for path in library.glob(f"T*/{request['id']}*"):
        path.unlink(missing_ok=True)


def print_result(request: Request, **fields: str) -> None:
    print(json.dumps({"id": request["id"], **fields}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="A simulated tape library for the hsm plugin.")
    parser.add_argument("operation", choices=["archive", "recall", "remove"])
    parser.add_argument("library", type=Path)
    parser.add_argument("--drives", type=int, default=2)
    parser.add_argument("--mount-seconds", type=float, default=5)
    arguments = parser.parse_args()
    requests_by_cartridge = defaultdict(list)
    for request in map(json.loads, sys.stdin):
        if arguments.operation == "remove":  # a library only updates its catalogue, without a mount
            remove_file(request, arguments.library)
            print_result(request)
        else:
            requests_by_cartridge[select_cartridge(request)].append(request)
    copy_file = archive_file if arguments.operation == "archive" else recall_file
    for cartridge, requests in requests_by_cartridge.items():
        with mount_cartridge(arguments.library, arguments.drives, arguments.mount_seconds):
            for request in requests:
                try:
                    copy_file(request, arguments.library / cartridge)
                except OSError as error:
                    print_result(request, error=f"cartridge {cartridge}: {error.strerror}")
                else:
                    print_result(request, location=cartridge)


if __name__ == "__main__":
    main()
