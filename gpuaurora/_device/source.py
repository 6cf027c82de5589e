"""Assembles a kernel's source: its file, the headers that it includes, and the headers that are generated."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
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
def read(file: str, folders: tuple[str, ...] = ()) -> str:
    """The text of ``kernels/<file>``. A file of the same name in one of `folders`, beside it, takes precedence."""
    path = _KERNELS / file
    return next(own for folder in (*folders, "") if (own := path.parent / folder / path.name).exists()).read_text(
        "utf-8"
    )


def assemble(name: str, config: Mapping[str, Any], headers: Mapping[str, str], folders: tuple[str, ...] = ()) -> str:
    """The source of ``kernels/<name>.cu`` with its includes expanded, since the disk caches do not hash headers.

    `config` becomes "config.h": numbers as constants, strings as type aliases. `headers` holds other generated ones.
    """
    numbers = [f"constexpr int {key} = {int(value)};\n" for key, value in config.items() if not isinstance(value, str)]
    types = [f"using {key} = {value};\n" for key, value in config.items() if isinstance(value, str)]
    generated = {"config.h": "".join([*numbers, '#include "common/team.cuh"\n', *types]), **headers}
    included = set()

    def expand(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        text = generated[file] if file in generated else read(file, folders)
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand("config.h") + expand(f"{name}.cu")
