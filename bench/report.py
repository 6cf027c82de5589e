"""Results as Markdown. A cell is a dictionary from `bench.run.run`, which is also what ``--json`` saves."""

import re
from dataclasses import dataclass
from statistics import geometric_mean

TIMES = (
    "Times are medians of the wall clock, and the CPU's come with the threads that the call kept busy. A ratio is the "
    "time of the fastest peer of any kind that gave a right answer, over ours. Regressions return standard errors on "
    'both sides, except where a peer is marked "coefficients only" or a note says otherwise. The normal equations get '
    "rss by subtraction, and float32 peers compute in float32."
)
BANDWIDTH = "Bandwidth is the size of the inputs over our time, as a share of the measured rate."
STABLE = "Stable peers leave out the normal equations and plain sums."
ERRORS = "Nothing was timed. An error is the worst in a sample of the models, relative to the field's largest entry."


def line(cells):
    return f"| {' | '.join(cells)} |"


def heading(columns):
    """The first column and those of peers hold words, and the others figures."""
    rules = ["---" if not place or name.startswith("Best") else "--:" for place, name in enumerate(columns)]
    return f"{line(columns)}\n|{'|'.join(rules)}|"


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _time(measurement, threads=False):
    if measurement.get("failure"):
        return "**failed**"
    busy = f" ({measurement['threads']:.1f} threads)" if threads and measurement["threads"] else ""
    return duration(measurement["seconds"]) + busy if measurement["seconds"] else ""


def ratio(cell, key="best"):
    return cell[key]["seconds"] / cell["seconds"] if cell[key] and cell["seconds"] else None


def _times(value):
    return "" if value is None else f"{value:.2f}x"


def _peer_name(peer):
    scaled = f", scaled from {100 * peer['fraction']:.2g}%" if peer["fraction"] < 1 else ""
    return peer["name"] + ", coefficients only" * peer["bare"] + scaled


def worst_first(cells):
    return sorted(cells, key=lambda cell: (not cell["failure"], ratio(cell) or float("inf")))


@dataclass
class Table:
    machine: dict  # from `bench.machine.describe`
    timed: bool
    ranked: bool  # and then it has the stable peers too

    def header(self):
        machine, lines = self.machine, [f"- CPU: {self.machine['cpu']}"]
        if machine["gpu"]:
            rate = f", {machine['bandwidth'] / 1e9:,.0f} GB/s measured" if machine["bandwidth"] else ""
            lines.append(f"- GPU: {machine['gpu']}{rate}")
        lines.append("- " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
        columns = ["Ours", *["Bandwidth"] * bool(machine["bandwidth"]), "Best peer", "Its time", "Ratio"]
        columns += ["Best stable peer", "Ratio"] * self.ranked
        columns = columns if self.timed else ["Our error", "Peers that are right"]
        return "\n".join([*lines, "", heading(["Job (models x n x p)", *columns])])

    def line(self, cell):
        if not self.timed:
            right = sum(not peer["failure"] for peer in cell["peers"])
            return line([cell["name"], _time(cell) or f"{cell['error']:.0e}", f"{right} of {len(cell['peers'])}"])
        threads, best, stable = not cell["gpu"], cell["best"], cell["stable"]
        found = [cell["name"], _time(cell, threads)]
        if self.machine["bandwidth"]:
            counted = cell["gpu"] and cell["input_bytes"] and cell["seconds"]
            found.append(f"{cell['input_bytes'] / cell['seconds'] / self.machine['bandwidth']:.0%}" if counted else "")
        found += [_peer_name(best), _time(best, threads), _times(ratio(cell))] if best else [""] * 3
        if self.ranked:
            found += [_peer_name(stable) if stable else "", _times(ratio(cell, "stable"))]
        return line(found)

    def footer(self, cells, seed, elapsed):
        legend = [TIMES, *[BANDWIDTH] * bool(self.machine["bandwidth"]), *[STABLE] * self.ranked]
        legend = [*(legend if self.timed else [ERRORS]), f"The seed was {seed}, and the run took {elapsed:.0f} s."]
        notes = {}  # the rows to which each applies
        for cell in cells:
            excluded = [f"{peer['name']} excluded ({peer['failure']})" for peer in cell["peers"] if peer["failure"]]
            for note in filter(None, [cell["note"], *excluded]):
                notes.setdefault(note, []).append(cell["name"])
        lines = [f"- {'; '.join(names)}: {note}" for note, names in notes.items()]
        lines += [f"- **{cell['name']} failed** ({cell['failure']})" for cell in cells if cell["failure"]]
        return "\n".join(["", " ".join(legend), "", *lines]).rstrip()


def _means(title, cells):
    best, stable = ([value for cell in cells if (value := ratio(cell, key))] for key in ("best", "stable"))
    against = [_times(geometric_mean(best)), _times(min(best)), str(sum(r < 1 for r in best))] if best else [""] * 3
    steady = f"{_times(geometric_mean(stable))} ({len(stable)})" if stable else ""
    return line([title, str(len(cells)), *against, steady])


def _table_of_means(title, groups):
    columns = [title, "Cells", "Against the best peer", "Worst", "Cells under 1x", "Against the best stable peer"]
    return "\n".join([heading(columns), *(_means(*group) for group in groups.items())])


def summary(cells):
    """Geometric means of the ratios, by the first word of a name. The brackets count the cells with a stable peer."""
    calls = {}
    for cell in cells:
        calls.setdefault(re.match(r"\w+", cell["name"]).group(), []).append(cell)
    return _table_of_means("Call", calls | {"**all**": cells})


def comparison(before, after):
    """The cells that two runs share, the first's worst first. A run that skipped its peers borrows the other's."""
    later = {cell["name"]: cell for cell in after}
    before = [cell for cell in before if cell["name"] in later]
    for old in before:
        new = later[old["name"]]
        for key in ("best", "stable"):
            old[key], new[key] = old[key] or new[key], new[key] or old[key]
    lines = [heading(["Job", "Before", "After", "Ratio before", "After", "Stable ratio before", "After"])]
    for old in worst_first(before):
        both = old, later[old["name"]]
        ratios = [_times(ratio(cell, key)) for key in ("best", "stable") for cell in both]
        lines.append(line([old["name"], *map(_time, both), *ratios]))
    runs = {"before": before, "after": [later[cell["name"]] for cell in before]}
    return "\n".join([*lines, "", _table_of_means("Run", runs)])
