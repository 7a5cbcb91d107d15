"""The status page: one document, without scripts or external resources."""

from html import escape
from pathlib import Path
from string import Template

from gftpd.frontend.monitoring.status import Status
from gftpd.frontend.monitoring.status_tables import (
    Cell,
    Meter,
    Table,
    build_tables,
    format_current_rates,
    format_summary,
)
from gftpd.runtime.formatting import escape_unprintable, format_duration, format_size

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
)
# importlib.resources would use a path that may be unreadable after dropping root.
_TEMPLATE = Template(Path(__file__).with_name("status.html").read_text("utf-8"))
_WIDTH, _HEIGHT = 1000, 120
_MIN_SPAN_SECONDS = 30.0
_MAX_UNWRAPPED_LENGTH = 20


def render_page(status: Status) -> bytes:
    sending, receiving = format_current_rates(status)
    return _TEMPLATE.substitute(
        host=_escape_text(status.host),
        health=status.health,
        summary=_escape_text(format_summary(status)),
        problems="".join(f"<li>{_escape_text(problem)}</li>" for problem in status.problems),
        warnings="".join(f"<li>{_escape_text(warning)}</li>" for warning in status.warnings),
        sending=sending,
        receiving=receiving,
        **_render_plot(status),
        tables="\n".join(map(_render_table, build_tables(status))),
    ).encode()


def _escape_text(text: str) -> str:
    return escape(escape_unprintable(text))


def _render_table(table: Table) -> str:
    if not table.rows:
        return f'<h2>{table.title}</h2><p class="quiet">None.</p>'
    head = "".join(f"<th>{column}</th>" for column in table.columns)
    body = "".join(f"<tr>{''.join(map(_render_cell, row))}</tr>" for row in table.rows)
    return f'<h2>{table.title}</h2><div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def _render_cell(cell: Cell) -> str:
    if isinstance(cell, Meter):
        return (
            f'<td class="short">{_escape_text(cell.text)}<progress value="{cell.fraction}"></progress></td>'
        )
    return f"<td{' class=short' * (len(cell) <= _MAX_UNWRAPPED_LENGTH)}>{_escape_text(cell)}</td>"


def _render_plot(status: Status) -> dict[str, str]:
    samples = status.throughput
    end = samples[-1].time if samples else 0.0
    span = max(end - samples[0].time if samples else 0.0, _MIN_SPAN_SECONDS)
    max_rate = max([1e6, *(max(sample.sent, sample.received) for sample in samples)])

    def format_point(timestamp: float, rate: float) -> str:
        return f"{_WIDTH * (1 - (end - timestamp) / span):.1f},{_HEIGHT * (1 - rate / max_rate):.1f}"

    return {
        "box": f"0 0 {_WIDTH} {_HEIGHT}",
        "sent_points": " ".join(format_point(sample.time, sample.sent) for sample in samples),
        "received_points": " ".join(format_point(sample.time, sample.received) for sample in samples),
        "top": f"{format_size(max_rate)}/s",
        "span": format_duration(span),
    }
