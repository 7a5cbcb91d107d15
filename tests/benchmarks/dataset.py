"""The files that a benchmark case transfers."""

import contextlib
import os
from dataclasses import dataclass, replace

KIB, MIB, GIB = 2**10, 2**20, 2**30
CHUNK_BYTES = 4 * MIB
PREFIX_BYTES = 16


@dataclass(frozen=True)
class FileSet:
    size: int
    count: int = 1
    depth: int = 0  # the files are in the leaves of a binary tree of directories with this depth

    @property
    def total_bytes(self):
        return self.size * self.count

    def apply_scale(self, factor):
        """Return a copy with the file count, or the size of a single file, multiplied by `factor`."""
        if self.count > 1:
            return replace(self, count=max(2, round(self.count * factor)))
        return replace(self, size=max(1, round(self.size * factor)))

    def __str__(self):
        unit, name = next(pair for pair in UNITS if self.size >= pair[0] or pair[0] == 1)
        size = f"{self.size / unit:.4g} {name}"
        return size if self.count == 1 else f"{self.count:,} x {size}"


UNITS = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")]


class Dataset:
    """A directory of random files, written once and used by every implementation."""

    def __init__(self, directory, workload):
        self.directory, self.workload = directory, workload
        self.names = [_make_file_name(index, workload.depth) for index in range(workload.count)]
        directory.mkdir()
        random_bytes = os.urandom(min(CHUNK_BYTES, workload.size))
        for name in self.names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("wb") as file:
                for offset in range(0, workload.size, CHUNK_BYTES):
                    # Every chunk starts differently, so that verification detects a wrong offset.
                    file.write(os.urandom(PREFIX_BYTES))
                    file.write(memoryview(random_bytes)[PREFIX_BYTES : workload.size - offset])
                file.truncate(workload.size)

    def modify_files(self):
        """Change every file, to invalidate its cached checksums."""
        for name in self.names if self.workload.size else ():
            with (self.directory / name).open("r+b", buffering=0) as file:
                file.write(os.urandom(min(PREFIX_BYTES, self.workload.size)))

    @contextlib.contextmanager
    def move_temporarily(self, directory):
        """Temporarily move the files to `directory`, which is empty and on the same file system."""
        original_directory, self.directory = self.directory, self.directory.rename(directory)
        try:
            yield
        finally:
            self.directory = directory.rename(original_directory)

    def verify_copy(self, directory):
        names = {str(path.relative_to(directory)) for path in directory.rglob("*") if not path.is_dir()}
        if names != set(self.names):
            raise AssertionError(f"{directory} does not contain exactly the files of the dataset")
        for name in self.names:
            if not _has_same_content(self.directory / name, directory / name):
                raise AssertionError(f"{directory / name} differs from the source file")


def _make_file_name(index, depth):
    return "".join(f"d{index >> level & 1}/" for level in range(depth)) + f"{index:06}.dat"


def _has_same_content(first, second):
    # filecmp reads 8 KiB at a time, which would take longer than the transfer.
    with first.open("rb") as first_file, second.open("rb") as second_file:
        while chunk := first_file.read(256 * KIB):
            if chunk != second_file.read(len(chunk)):
                return False
        return not second_file.read(1)
