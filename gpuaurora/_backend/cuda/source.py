"""Assembles a kernel's source: its file, the headers that it includes, and the headers that are generated."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from gpuaurora import _rules as rules
from gpuaurora._records import layouts
from gpuaurora._status import Pending, Status
from gpuaurora._trace import device_function, spell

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


def assemble(name: str, config: Mapping[str, object], traced: str = "") -> str:
    """The whole source of ``kernels/<name>.cu``. It is joined here because CuPy's disk cache ignores headers.

    `config` becomes "config.h": numbers as constants, strings as type aliases. Its entry P sizes "records.h".
    """
    settings = [
        f"using {key} = {value};\n" if isinstance(value, str) else f"constexpr int {key} = {int(value)};\n"  # type: ignore[call-overload]
        for key, value in config.items()
        if key != "P"
    ]
    generated = {
        "config.h": '#include "team.cuh"\n' + "".join(settings),
        "records.h": _records_header(config.get("P", 1)),  # type: ignore[arg-type]
        "rules.h": _rules_header(),
        "traced.h": traced,
    }
    included = set()

    def expand(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        text = generated[file] if file in generated else (_KERNELS / file).read_text()
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand("config.h") + expand(f"{name}.cu")
