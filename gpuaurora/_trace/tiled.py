"""Prints a traced formula of one row for a whole tile of rows, as a series of short loops.

An exponential or a logarithm is a long chain of dependent instructions. A CPU overlaps the chains of several rows only
if they lie close together in the program, so each gets a loop of its own, and its results an array. So does each side
of a branch. Plain arithmetic is repeated in the loops that need it, and what no row affects is computed outside them.
"""

import re
from collections.abc import Callable
from typing import Any

from gpuaurora._trace.tracer import traced_parts

_LONG = re.compile(r"(exp|expm1|log|log1p|erf|erfc|erfcx|sin|cos|tan|atan2|normcdfinv)\(")
_VARIABLE = re.compile(r"\bv\d+\b")
_DEFINITION = re.compile(r"(?:Real|Flag) (v\d+) = (.*);")
_BRANCH = re.compile(r"if \(any\((.*)\)\) \{")


def tile_function(function: Callable[..., Any], name: str, rows: int) -> str:
    """`function`, whose first parameter is named `row`, as ``name(row, count, its other arguments, take)``.

    That calls ``take(t, result)`` with the result for ``row(t)``, for each t below `count`, which is at most `rows`.
    """
    declarations, (_, *parameters), body, returns, value = traced_parts(function)
    arrays, repeated, printed = set[str](), dict[str, str](), list[str]()

    def varies(text: str) -> bool:
        return "row." in text or any(found in arrays or found in repeated for found in _VARIABLE.findall(text))

    def for_each_row(statement: str) -> str:
        needed, statements = set(_VARIABLE.findall(statement)), [statement]
        for variable, definition in reversed(repeated.items()):
            if variable in needed:
                needed.update(_VARIABLE.findall(definition))
                statements.insert(0, definition)
        text = _VARIABLE.sub(lambda found: found[0] + "[t]" * (found[0] in arrays), " ".join(statements))
        return f'_Pragma("nounroll") for (int t = 0; t < count; ++t) {{ {text.replace("row.", "row(t).")} }}'

    for line in body:
        if defined := _DEFINITION.fullmatch(line):
            variable, expression = defined.groups()
            is_branch = expression == "0"  # its sides then set it
            if is_branch or (varies(expression) and _LONG.match(expression)):
                arrays.add(variable)
                printed += [f"Real {variable}[{rows}];", "" if is_branch else for_each_row(line.removeprefix("Real "))]
            elif varies(expression):
                repeated[variable] = line
            else:
                printed.append(line)
        elif (branch := _BRANCH.fullmatch(line)) and varies(line):
            due = f"due{len(printed)}"
            printed += [f"Flag {due} = false;", for_each_row(f"{due} = {due} || {branch[1]};"), f"if (any({due})) {{"]
        else:
            printed.append(for_each_row(line) if varies(line) else line)
    printed.append(for_each_row(f"take(t, {returns}{value});"))
    head = f"__forceinline__ void {name}(Row row, int count, {', '.join(parameters)}, Take take) {{"
    return f"{declarations}template <class Row, class Take>\n" + "\n    ".join([head, *printed]) + "\n}\n"
