"""Results as Markdown tables: every implementation during a run, and a summary for the docs."""

from tests.benchmarks.dataset import GIB, MIB
from tests.benchmarks.definitions import Role

COLUMNS = {
    "Work": 50,
    "Implementation": 15,
    "Best s": 7,
    "Worst s": 7,
    "Over ours": 9,
    "Goal": 4,
    "CPU s": 6,
    "CPU s/GiB": 9,
    "Peak MiB": 8,
    "Client CPU s": 12,
}


def format_header():
    return _format_line(COLUMNS) + "\n" + _format_line("-" * width for width in COLUMNS.values())


def format_case(case):
    """Format one line per implementation. The goal is on the line of the fastest peer."""
    return "\n".join(_format_line(_format_cells(case, entry)) for entry in case.entries)


def format_summary(cases):
    """Format one line per case that has a peer, compared with its fastest peer."""
    names = ["Work", "Ours, s", "Peer, s", "Ratio", "Goal", "Floor, s", "CPU s", "Peak MiB", "Client CPU s"]
    table = [
        names,
        ["---"] * len(names),
        *(_format_summary_cells(case) for case in cases if case.get_fastest(Role.PEER)),
    ]
    used_columns = [index for index in range(len(names)) if any(cells[index] for cells in table[2:])]
    return "\n".join(f"| {' | '.join(cells[index] for index in used_columns)} |" for cells in table)


def _format_summary_cells(case):
    subject, peer, baseline = map(case.get_fastest, (Role.SUBJECT, Role.PEER, Role.BASELINE))
    measured_entries = [entry for entry in (subject, peer) if entry.peak_bytes]
    return [
        case.title,
        f"{subject.best.seconds:.2f}",
        f"{_format_bound(peer)}{peer.best.seconds:.2f}",
        f"**{_format_bound(peer)}{case.get_ratio(peer):.2f}**",
        f"{case.goal:g}" if case.goal else "",
        f"{baseline.best.seconds:.2f}" if baseline else "",
        " / ".join(f"{entry.best.server_cpu_seconds:.2f}" for entry in measured_entries),
        " / ".join(f"{entry.peak_bytes / MIB:.0f}" for entry in measured_entries),
        f"{subject.best.client_cpu_seconds:.2f}",
    ]


def _format_cells(case, entry):
    cpu, peak, bound = entry.best.server_cpu_seconds, entry.peak_bytes, _format_bound(entry)
    return [
        case.title if entry is case.entries[0] else "",
        entry.implementation,
        f"{bound}{entry.best.seconds:.3f}",
        f"{bound}{max(sample.seconds for sample in entry.samples):.3f}",
        "" if entry.role == Role.SUBJECT else f"{bound}{case.get_ratio(entry):.2f}",
        f"{case.goal:g}" if case.goal and entry is case.get_fastest(Role.PEER) else "",
        f"{cpu:.2f}" if peak else "",
        # With less data than this, the figure would only describe the logins.
        f"{cpu * GIB / case.total_bytes:.2f}" if peak and case.total_bytes >= 100 * MIB else "",
        f"{peak / MIB:.0f}" if peak else "",
        f"{entry.best.client_cpu_seconds:.2f}",
    ]


def _format_bound(entry):
    return ">" if entry.best.is_timed_out else ""


def _format_line(cells):
    return (
        "| "
        + " | ".join(cell.ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
        + " |"
    )
