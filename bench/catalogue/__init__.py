"""Every case, in the order of the table.

A module has functions that build a `Case` at any shape, and yields rows of them: `fixed(plan)` at chosen shapes, and
`drawn(plan)` at random ones. Cases use only the public interface, so that they can time any version.
"""

from dataclasses import replace

from bench.catalogue import (
    curves,
    dependence,
    frames,
    genes,
    genetics,
    layouts,
    linalg,
    minimise,
    overheads,
    splines,
    stacks,
)


def fixed(plan):
    modules = stacks, linalg, overheads, dependence, layouts, genetics, genes, frames, splines, curves, minimise
    rows = [row for module in modules for row in module.fixed(plan)]
    return rows if plan.gpu else [replace(row, name=f"CPU {row.name}") for row in rows]


def drawn(plan):
    modules = stacks, dependence, linalg, layouts, genetics, genes, frames, splines, curves, minimise
    return [row for module in modules for row in module.drawn(plan)]
