"""A sweep's cells as Markdown tables, worst first."""

from statistics import geometric_mean

from bench.report import duration
from bench.sweep.plan import INEXACT

LEGEND = (
    "A ratio is the time of the fastest peer that gave a right answer, over ours. Stable peers leave out the normal "
    "equations and plain sums. Least-squares peers return standard errors, as we do; the normal equations get rss by "
    "subtraction, and float32 peers compute in float32."
)


def summarise(outcome):
    """What the tables need of a `bench.run.Outcome`."""
    ours = outcome.ours[0]
    right = sorted((peer for peer in outcome.peers if not peer.failure), key=lambda peer: peer.seconds)
    cell = {"name": outcome.job, "seconds": ours.seconds, "failure": ours.failure}
    for key, peers in [("best", right), ("stable", [peer for peer in right if peer.kind != INEXACT])]:
        cell[key] = {"name": peers[0].name, "seconds": peers[0].seconds} if peers else None
    return cell


def ratio(cell, key="best"):
    return cell[key]["seconds"] / cell["seconds"] if cell[key] and not cell["failure"] else None


def _times(value):
    return "" if value is None else f"{value:.2f}x"


def _our_time(cell):
    return "**failed**" if cell["failure"] else duration(cell["seconds"])


def _markdown(columns, lines):
    return [f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *lines]]


def _ranked(cells):
    return sorted(cells, key=lambda cell: (not cell["failure"], ratio(cell) or float("inf")))


def line(cell):
    found = [cell["name"], _our_time(cell)]
    for key in ("best", "stable"):
        found += [cell[key]["name"] if cell[key] else "", _times(ratio(cell, key))]
    return found


def means(cells, label=""):
    for key, peer in [("best", "best peer"), ("stable", "best stable peer")]:
        if ratios := [value for cell in cells if (value := ratio(cell, key))]:
            below = sum(value < 1 for value in ratios)
            mean = _times(geometric_mean(ratios))
            yield f"- {label}against the {peer}: geometric mean {mean}; {below} of {len(ratios)} cells are below 1x"


def ranking(cells):
    columns = ["Cell (models x n x p)", "Ours", "Best peer", "Ratio", "Best stable peer", "Ratio"]
    failures = [f"- **{cell['name']} failed** ({cell['failure']})" for cell in cells if cell["failure"]]
    return "\n".join([*_markdown(columns, map(line, _ranked(cells))), "", *means(cells), *failures, "", LEGEND])


def comparison(before, after):
    """The cells that two sweeps share, in the order of the first. One that skipped its peers borrows the other's."""
    later = {cell["name"]: cell for cell in after}
    pairs = [(old, later[old["name"]]) for old in before if old["name"] in later]
    for old, new in pairs:
        for key in ("best", "stable"):
            old[key], new[key] = old[key] or new[key], new[key] or old[key]
    before, lines = _ranked(old for old, _ in pairs), []
    for old in before:
        both = old, later[old["name"]]
        ratios = [_times(ratio(cell, key)) for key in ("best", "stable") for cell in both]
        lines.append([old["name"], *map(_our_time, both), *ratios])
    columns = ["Cell", "Before", "After", "Ratio before", "After", "Stable ratio before", "After"]
    totals = [*means(before, "before, "), *means([new for _, new in pairs], "after, ")]
    return "\n".join([*_markdown(columns, lines), "", *totals])
