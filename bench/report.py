"""Outcomes as a Markdown table: a line for each of our calls and each kind of peer."""

COLUMNS = ("Job (models x n x p)", "Ours", "Bandwidth", "Best peer", "Its time", "Ratio", "Target")
LEGEND = (
    "Times are medians of the wall clock. Ratio is the peer's time over ours. Bandwidth is the size of the inputs "
    "over our time, as a share of the measured rate. Our fits return standard errors; least-squares peers return "
    "only coefficients, unless a note says otherwise."
)


def line(cells):
    return "| " + " | ".join([*cells, *[""] * (len(COLUMNS) - len(cells))]) + " |"


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def time_cell(measurement, gpu):
    return duration(measurement.seconds) + (
        "" if gpu or measurement.threads is None else f" ({measurement.threads:.1f} threads)"
    )


def verdict(goal, met):
    return f"{goal} met" if met else f"{goal} **missed**"


def title(outcome, ours):
    return f"{outcome.job}, {ours.name}" if ours.name else outcome.job


def header(machine):
    lines = [f"- CPU: {machine.cpu}; CPU rows give the threads that each call kept busy"]
    if machine.gpu:
        lines.append(f"- GPU: {machine.gpu}, {machine.bandwidth / 1e9:,.0f} GB/s measured")
    lines.append("- " + ", ".join(f"{name} {version}" for name, version in machine.versions.items()))
    return "\n".join([*lines, "", line(COLUMNS), "|---|--:|--:|---|--:|--:|---|"])


def comparisons(outcome, ours):
    """Yield the last four cells for the fastest correct peer of each kind."""
    for kind, target in ours.against.items():
        peers = [peer for peer in outcome.peers if peer.kind == kind and not peer.failure]
        if peers:
            best = min(peers, key=lambda peer: peer.seconds)
            ratio = best.seconds / ours.seconds
            name = best.name if best.fraction == 1 else f"{best.name}, scaled from {100 * best.fraction:.2g}%"
            goal = verdict(f"{target:g}x", ratio >= target) if target else ""
            yield [name, time_cell(best, outcome.gpu), f"{ratio:.2f}x", goal]


def our_lines(outcome, ours, machine):
    if ours.failure:
        return [line([title(outcome, ours), "**failed**"])]
    share = f"{outcome.input_bytes / ours.seconds / machine.bandwidth:.0%}" if outcome.input_bytes else ""
    first, *others = list(comparisons(outcome, ours)) or [["", "", "", ""]]
    if ours.limit:
        limit = verdict(f"under {duration(ours.limit)}", ours.seconds <= ours.limit)
        first[-1] = f"{first[-1]}; {limit}" if first[-1] else limit
    lead = [title(outcome, ours), time_cell(ours, outcome.gpu), share]
    return [line(lead + first), *(line(["", "", "", *cells]) for cells in others)]


def rows(outcome, machine):
    return "\n".join(text for ours in outcome.ours for text in our_lines(outcome, ours, machine))


def footer(outcomes, elapsed):
    notes = []
    for outcome in outcomes:
        if outcome.note:
            notes.append(f"- {outcome.job}: {outcome.note}")
        notes += [f"- {outcome.job}: {peer.name} excluded ({peer.failure})" for peer in outcome.peers if peer.failure]
        notes += [f"- **{title(outcome, ours)} failed** ({ours.failure})" for ours in outcome.ours if ours.failure]
    return "\n".join(["", f"{LEGEND} The run took {elapsed:.0f} s.", "", *notes]).rstrip()
