"""Results as an SVG bar chart: for each case, the time of gftpd and of the fastest peer."""

from html import escape

from tests.benchmarks.definitions import Role

WIDTH, MARGIN, ROW_HEIGHT, BAR_HEIGHT = 900, 16, 40, 14
BARS_LEFT, MAX_BAR_WIDTH, TOP = 350, 340, 64
COLOURS = {Role.SUBJECT: "#1f6feb", Role.PEER: "#a8b1bb"}


def draw_chart(results):
    cases = [case for case in results.cases if case.get_fastest(Role.PEER)]
    height = TOP + ROW_HEIGHT * len(cases) + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
            ' font-family="sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
            _draw_text(MARGIN, 26, "Time taken, each case to its own scale: shorter is better", bold=True),
            _draw_text(MARGIN, 44, results.machine),
            _draw_text(WIDTH - MARGIN, 44, "Peer's time over ours", anchor="end"),
            *(
                shape
                for index, case in enumerate(cases)
                for shape in _draw_case(case, TOP + index * ROW_HEIGHT)
            ),
            "</svg>\n",
        ]
    )


def _draw_case(case, top):
    subject, peer = case.get_fastest(Role.SUBJECT), case.get_fastest(Role.PEER)
    slowest = max(subject.best.seconds, peer.best.seconds)
    yield _draw_text(MARGIN, top + 19, case.title)
    for entry, y in ((subject, top), (peer, top + BAR_HEIGHT + 2)):
        length = MAX_BAR_WIDTH * entry.best.seconds / slowest
        colour = COLOURS[entry.role]
        yield f'<rect x="{BARS_LEFT}" y="{y}" width="{length:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
        yield _draw_text(BARS_LEFT + length + 6, y + 11, f"{entry.implementation} {entry.best.seconds:.2f} s")
    yield _draw_text(WIDTH - MARGIN, top + 19, f"{case.get_ratio(peer):.2f}", anchor="end", bold=True)


def _draw_text(x, y, text, anchor="start", bold=False):
    weight = "bold" if bold else "normal"
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{escape(text)}</text>'
