"""The progress bar of `gftpd copy`. It is a separate module because rich is slow to import."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as rich_progress
from rich.console import Console

from gftpd.client import Progress


@contextmanager
def show_progress_bar(initial_progress: Progress) -> Iterator[Callable[[Progress], None]]:
    """Display a bar, and yield a function that updates it. Other output appears above the bar."""
    columns = [
        rich_progress.TextColumn("{task.description}"),
        rich_progress.BarColumn(),
        rich_progress.DownloadColumn(),
        rich_progress.TransferSpeedColumn(),
        rich_progress.TimeRemainingColumn(),
    ]
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with rich_progress.Progress(
        *columns, console=console, auto_refresh=False, speed_estimate_period=10
    ) as bar:
        task = bar.add_task("", total=initial_progress.total, completed=initial_progress.done)

        def update_bar(progress: Progress) -> None:
            files = f"{progress.files_done}/{progress.files_total} files" if progress.files_total > 1 else ""
            bar.update(task, completed=progress.done, description=files, refresh=True)

        yield update_bar
