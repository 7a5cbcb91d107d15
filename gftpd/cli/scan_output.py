"""What `gftpd scan` writes: its progress bars, its report and the dump."""

import os
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gftpd.config.load import wrap_config_errors
from gftpd.dsi import STAGE_PREFIX
from gftpd.runtime.formatting import escape_unprintable
from gftpd.storage.scrub import FileResult, FileStatus

_REFRESH_SECONDS = 0.1

UpdateProgress = Callable[[int, int], None]
"""Takes the number of files and of bytes that are done."""


@contextmanager
def show_progress(verb: str, total_bytes: int | None) -> Iterator[UpdateProgress]:
    """Display a bar if standard error is a terminal, and yield a function that updates it."""
    if not sys.stderr.isatty():
        yield lambda _file_count, _byte_count: None
        return
    from rich import progress  # slow to import
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task, refresh_time = bar.add_task(verb, total=total_bytes), 0.0

    def update_bar(file_count: int, byte_count: int) -> None:
        nonlocal refresh_time
        if (now := time.monotonic()) > refresh_time:
            refresh_time = now + _REFRESH_SECONDS
            bar.update(task, completed=byte_count, description=f"{verb} {file_count:,} files", refresh=True)

    with bar:
        yield update_bar


class ScanReport:
    """Counts results, and prints a line for each file or directory that has failed or changed."""

    def __init__(self, export_path: str) -> None:
        self.counts = Counter[FileStatus]()
        self.has_failures = False
        self._prefix = export_path.rstrip("/")

    def to_full_path(self, path: str) -> str:
        return self._prefix + path

    def add_result(self, path: str, result: FileResult) -> None:
        self.counts[result.status] += 1
        self.has_failures |= result.has_failed
        if result.detail:
            print(
                escape_unprintable(f"{result.status}: {self.to_full_path(path)}: {result.detail}"), flush=True
            )

    def add_error(self, path: str, error: OSError) -> None:
        self.add_result(path, FileResult.from_error(error))


class DumpFile:
    """One path per line, in UTF-8. It is hidden until `publish_dump`, so no reader sees a part of it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with wrap_config_errors("--dump", OSError):
            if path.exists() and not path.is_file():
                raise OSError(f"{path} is not a regular file")
            self._temporary_path = path.with_name(STAGE_PREFIX + secrets.token_hex(12))
            self._file = self._temporary_path.open("x", encoding="utf-8")

    def write_paths(self, prefix: str, files: list[tuple[str, int]]) -> None:
        """Write a line for each of `files`. Control characters and bytes that are not UTF-8 are escaped."""
        if not files:
            return
        names = [name for name, _ in files]
        if not "".join(names).isprintable():
            names = [*map(escape_unprintable, names)]
        prefix = escape_unprintable(prefix)
        with wrap_config_errors("--dump", OSError):
            self._file.write(prefix + f"\n{prefix}".join(names) + "\n")

    def publish_dump(self, is_complete: bool) -> Path:
        """Rename the dump, and return its path.

        One that is not complete gets a suffix, since Rucio would take each omitted file for lost.
        """
        path = self._path if is_complete else self._path.with_name(f"{self._path.name}.incomplete")
        with wrap_config_errors("--dump", OSError):
            self._file.flush()
            os.fsync(self._file)
            self._temporary_path.replace(path)
        return path

    def close(self) -> None:
        with suppress(OSError):
            self._temporary_path.unlink(missing_ok=True)
        with suppress(OSError):
            self._file.close()
