"""Prints the events of a copy, as text with a progress bar or as JSON lines."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from gftpd.client import Copied, CopyOptions, Event, Failed, Planned, Progress, Retrying, Summary
from gftpd.runtime.formatting import escape_unprintable, format_size

_PROGRESS_BAR_DELAY_SECONDS = 0.3
"""A copy that takes less time shows no progress bar, and does not import rich."""
_JSON_PROGRESS_SECONDS = 1.0


def print_error(line: str) -> None:
    print(f"gftpd: {escape_unprintable(line)}", file=sys.stderr)


class CopyReport(ExitStack):
    def __init__(self, as_json: bool = False, quiet: bool = False, lists_files: bool = False) -> None:
        """With `lists_files`, a line for each copied file replaces the progress reports."""
        super().__init__()
        self._as_json, self._quiet, self._lists_files = as_json, quiet, lists_files
        self._has_terminal = sys.stderr.isatty() and not (as_json or quiet)
        self._draw: Callable[[Progress], None] | None = None
        self._start_time, self._next_json_time = time.monotonic(), 0.0
        self._first_error: OSError | None = None

    def on_event(self, event: Event) -> None:
        if isinstance(event, Progress):
            if not self._lists_files:
                self._on_progress(event)
        elif isinstance(event, Failed):
            self.on_error(event.error, source=event.source, destination=event.destination)
        elif self._as_json:
            _print_json_event(type(event).__name__.lower(), event._asdict())
        elif isinstance(event, Retrying) and not self._quiet:
            action = f"resuming with {format_size(event.kept)} transferred" if event.kept else "retrying"
            print_error(f"{event.source}: {event.cause}; {action}")
        elif isinstance(event, Planned) and not self._quiet:
            print(escape_unprintable(f"Would copy {event.source} -> {event.destination}"))
        elif isinstance(event, Copied) and self._lists_files and not self._quiet:
            print(escape_unprintable(f"Copied {event.source} -> {event.destination}"), flush=True)

    def on_error(self, error: OSError, **locations: str) -> None:
        if error is not self._first_error:  # which is raised again at the end
            self._first_error = self._first_error or error
            print_error(str(error.strerror))
            if self._as_json:
                _print_json_event("failed", {**locations, "errno": error.errno, "error": error.strerror})

    def on_success(self, summary: Summary, options: CopyOptions) -> None:
        if self._as_json:
            _print_json_event("summary", summary._asdict())
        elif not self._quiet:
            files = f"{summary.copied:,} file{'' if summary.copied == 1 else 's'}"
            speed = f"in {summary.seconds:.2f} s ({format_size(summary.size / summary.seconds)}/s)"
            verification = f"verified by {options.checksum}" if options.checksum else "not verified"
            skipped = f"; {summary.skipped:,} up to date" if summary.skipped else ""
            if options.dry_run:
                print(f"Would copy {files}, {format_size(summary.size)}{skipped}")
            else:
                print(f"Copied {files}, {format_size(summary.size)} {speed}, {verification}{skipped}")

    def _on_progress(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._as_json and now >= self._next_json_time:
            self._next_json_time = now + _JSON_PROGRESS_SECONDS
            _print_json_event("progress", progress._asdict())
        elif self._has_terminal and now - self._start_time > _PROGRESS_BAR_DELAY_SECONDS:
            from gftpd.cli.progress_bar import show_progress_bar

            self._draw = self._draw or self.enter_context(show_progress_bar(progress))
            self._draw(progress)


def _print_json_event(event: str, fields: dict[str, object]) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)
