"""Assembles a kernel's source: its file, the headers that it includes, and the headers that are generated."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from gpuaurora._least_squares import rules
from gpuaurora._least_squares.records import layouts
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import device_function
from gpuaurora._trace.tracer import spell

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the kernels inside the package; a checkout has them beside it.
_KERNELS = _PACKAGE / "_kernels" if (_PACKAGE / "_kernels").is_dir() else _PACKAGE.parent / "kernels"
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)

_C_TYPES = {
    "f8": "double",
    "f4": "float",
    "b1": "unsigned char",
    **{f"i{size}": f"signed {name}" for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))},
    **{f"u{size}": f"unsigned {name}" for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))},
}


def c_type(dtype: object) -> str:
    return _C_TYPES[dtype.str[1:]]  # type: ignore[attr-defined]


@cache
def _rules_header() -> str:
    codes = [f"constexpr int {code.name} = {code.value};\n" for code in (*Status, *Pending, *rules.Level)]
    numbers = [f"constexpr double {name} = {spell(value)};\n" for name, value in rules.KERNEL_CONSTANTS.items()]
    return "".join([*codes, *numbers, *map(device_function, rules.KERNEL_RULES)])


def _records_header(p: int) -> str:
    structs = "".join(layout.struct for layout in vars(layouts(p)).values())
    return f"constexpr int P = {p}, Q = P + 2;\n{structs}"


@cache
def read(file: str, folders: tuple[str, ...] = ()) -> str:
    """A file of kernels/, or its namesake in the first of these folders there that has one."""
    return next(path for folder in (*folders, "") if (path := _KERNELS / folder / file).exists()).read_text("utf-8")


def assemble(name: str, config: Mapping[str, Any], traced: str = "", folders: tuple[str, ...] = ()) -> str:
    """The whole source of ``kernels/<name>.cu``. It is joined here because the disk caches ignore headers.

    `config` becomes "config.h": numbers as constants, strings as type aliases. Its entry P sizes "records.h".
    """
    numbers = [
        f"constexpr int {key} = {int(value)};\n"
        for key, value in config.items()
        if not isinstance(value, str) and key != "P"
    ]
    types = [f"using {key} = {value};\n" for key, value in config.items() if isinstance(value, str)]
    generated = {
        "config.h": "".join([*numbers, '#include "team.cuh"\n', *types]),
        "records.h": _records_header(config.get("P", 1)),
        "rules.h": _rules_header(),
        "traced.h": traced,
    }
    included = set()

    def expand(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        text = generated[file] if file in generated else read(file, folders)
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand("config.h") + expand(f"{name}.cu")
