"""Prints a status on a terminal. Rich gets every string as `Text`, so that none is parsed as markup."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gftpd.frontend.monitoring.status import Health, Status
from gftpd.frontend.monitoring.status_tables import build_tables, format_current_rates, format_summary
from gftpd.runtime.formatting import escape_unprintable

_HEALTH_COLORS = {Health.OK: "green", Health.DEGRADED: "yellow", Health.DOWN: "red"}
_BARS = "▁▂▃▄▅▆▇█"
_PLOT_SAMPLE_COUNT = 30
_UNLIMITED_WIDTH = 10_000
_UNWRAPPED_COLUMNS = ("Id", "Verb")


def print_status(status: Status) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    console.print(
        Text.assemble(f"{escape_unprintable(status.host)}: ", (status.health, _HEALTH_COLORS[status.health]))
    )
    for problem in status.problems:
        console.print(Text(f"  {escape_unprintable(problem)}", "red"))
    for warning in status.warnings:
        console.print(Text(f"  warning: {escape_unprintable(warning)}", "yellow"))
    console.print(Text(escape_unprintable(format_summary(status))))
    totals = [sample.sent + sample.received for sample in status.throughput[-_PLOT_SAMPLE_COUNT:]]
    plot = "".join(_BARS[round(total / max(*totals, 1) * (len(_BARS) - 1))] for total in totals)
    console.print(Text(f"{', '.join(format_current_rates(status))}  {plot}"))
    for title, columns, rows in build_tables(status):
        console.print(Text(f"\n{title}{'' if rows else ': none'}", "bold"))
        if rows:
            headers = (
                Column(column, overflow="fold", no_wrap=column in _UNWRAPPED_COLUMNS) for column in columns
            )
            table = Table(
                *headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
            )
            for row in rows:
                table.add_row(*(Text(escape_unprintable(str(cell))) for cell in row))
            console.print(table)
