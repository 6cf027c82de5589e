"""Writes reference.md from the docstrings. Griffe reads the source without importing it, so no extra is needed."""

import re
import textwrap
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("reference.md")
MODULES = ("linalg", "families", "links", "splines", "optimization")
# Users meet these as results, and never make them.
UNEXPORTED = ("_dask.lazy_fit.LazyFit", "_results.wald.WaldTest", "_results.likelihood_ratio.LikelihoodRatioTest")
RESULTS = {
    "LinearFit",
    "GLMFit",
    "CurveFit",
    "SmoothFit",
    "LazyFit",
    "WaldTest",
    "LikelihoodRatioTest",
    "QR",
    "OptimizationResult",
}
INTERNAL = {"assemble", "field_names"}  # with the members of Layout, these are for the package's own use
HEAD = """\
# API reference

`ga` is `gpuaurora`, and `...` in a shape is the batch. [Rules for every call](calls.md) says what arrays the calls take
and return. `make reference` writes this page from the docstrings."""


def sections(item: Any, kind: str) -> list[Any]:
    """The entries of a docstring's sections of one kind."""
    parsed = item.docstring.parsed if item.docstring else []
    return [entry for section in parsed if section.kind.value == kind for entry in section.value]


def prose(item: Any) -> str:
    parsed = item.docstring.parsed if item.docstring else []
    return "\n\n".join(section.value for section in parsed if section.kind.value == "text")


def table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    """Names that follow one another with the same description share a row."""
    runs = groupby(rows, lambda row: row[1:])
    merged = [(", ".join(f"`{row[0]}`" for row in run), *rest) for rest, run in runs]
    lines = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in (head, *merged)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (lines[0], ["---"] * len(head), *lines[1:]))


def written_type(entry: Any, item: Any) -> str:
    """The type as the docstring has it, since griffe would put the signature's in the place of a missing one."""
    found = re.search(rf"^(?:\w+, )*{re.escape(entry.name)}(?:, \w+)* : (.+)$", item.docstring.value, re.MULTILINE)
    kind = found[1].removesuffix(", optional") if found else ""
    return re.sub(r'"[^"]*"|\(.*?\)', r"`\g<0>`", re.sub("[{}]", "", kind))


def attributes(kind: Any) -> Iterator[tuple[str, str]]:
    """The names and meanings in a class's own Attributes section."""
    for entry in sections(kind, "attributes"):
        written, meaning = written_type(entry, kind), entry.description
        if written and meaning:
            meaning = f"{written}: {meaning[0].lower()}{meaning[1:]}"
        for name in entry.name.split(", "):
            yield name, meaning


def is_field(member: Any) -> bool:
    return member.is_attribute or any(str(decorator.value) == "field" for decorator in member.decorators)


def parameters(item: Any) -> list[Any]:
    return [] if item.name in RESULTS else [parameter for parameter in item.parameters if parameter.name != "self"]


def signature(name: str, item: Any) -> str:
    kinds, parts = griffe.ParameterKind, []
    for parameter in parameters(item):
        if parameter.kind is kinds.keyword_only and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is None else f"={parameter.default}".replace("'", '"').replace("e-0", "e-")
        parts.append(f"**{parameter.name}" if parameter.kind is kinds.var_keyword else parameter.name + default)
    return textwrap.fill(f"{name}({', '.join(parts)})", 100, subsequent_indent="    ", break_on_hyphens=False)


class Reference:
    """The page's text, and the public names that have no description."""

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self._shown: dict[str, Any] = {}  # the class under which each member was first described
        self._package = griffe.load(
            "gpuaurora",
            search_paths=[PAGE.parents[1]],
            try_relative_path=False,
            allow_inspection=False,
            docstring_parser="numpy",
            docstring_options={"warnings": False},
        )
        self.text = re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(filter(None, self._page()))) + "\n"

    def _page(self) -> Iterator[str]:
        package = self._package
        top = [package[name] for name in package.exports if name not in MODULES] + [package[p] for p in UNEXPORTED]
        parts = {
            "Calls": [item for item in top if item.is_function],
            "Layouts": [item for item in top if "._layouts." in item.canonical_path],
            "Results": sorted(
                (item for item in top if item.name in RESULTS), key=lambda item: item.name != "LinearFit"
            ),
        }
        placed = {item.name for items in parts.values() for item in items}
        parts["Statuses, warnings and errors"] = [item for item in reversed(top) if item.name not in placed]
        for name in MODULES:
            members = [self._exported(package[name], export) for export in package[name].exports]
            parts[f"ga.{name}"] = sorted(members, key=lambda item: (item.is_class, item.filepath, item.lineno))

        index = [
            f"| {title} | {', '.join(f'[{item.name}](#{self._anchor(title, item)})' for item in items)} |"
            for title, items in parts.items()
        ]
        yield from (HEAD, "\n".join(["| Part | Names |", "| --- | --- |", *index]))
        for title, items in parts.items():
            yield f"## {title}"
            if title.startswith("ga."):
                yield self._described(title, prose(package[title.removeprefix("ga.")]))
            for item in items:
                name = self._name(title, item)
                yield f"### {self._heading(title, item)}"
                yield from self._class(name, item) if item.is_class else self._callable(name, item)

    @staticmethod
    def _exported(module: Any, name: str) -> Any:
        """A function may have the name of the file that defines it."""
        return module[name][name] if module[name].is_module else module[name]

    @staticmethod
    def _name(title: str, item: Any) -> str:
        if title.startswith("ga."):
            return f"{title}.{item.name}"
        return f"ga.{item.name}" if item.is_alias else item.name

    def _heading(self, title: str, item: Any) -> str:
        """Anchors ignore letter case, and ``QR`` and ``qr`` each need one."""
        return "class " * item.is_class + self._name(title, item)

    def _anchor(self, title: str, item: Any) -> str:
        return self._heading(title, item).replace(".", "").replace(" ", "-").lower()

    def _described(self, name: str, description: str) -> str:
        if not description.strip():
            self.gaps.append(name)
        return description

    def _callable(self, name: str, item: Any) -> Iterator[str]:
        """A short docstring may describe a parameter by naming it in its text."""
        if (item.is_function or parameters(item)) and item.name != "__getitem__":
            yield f"```py\n{signature(name, item)}\n```"
        yield self._described(name, prose(item))
        entries = {entry.name.lstrip("*"): entry for entry in sections(item, "parameters")}
        taken = [parameter.name for parameter in parameters(item)]
        named = re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", prose(item))))
        self.gaps += [f"{name}({one})" for one in taken if one not in entries and one not in named]
        self.gaps += [f"{name}({one}), which it does not take" for one in entries if one not in taken]
        if entries:
            yield table(
                ("Parameter", "Type", "Meaning"),
                [
                    (entry.name, written_type(entry, item), self._described(f"{name}({one})", entry.description))
                    for one, entry in entries.items()
                ],
            )
        for entry in sections(item, "returns"):
            what = (
                f"`{entry.name}`, {written_type(entry, item)}"
                if entry.name
                else f"`{entry.annotation}`".replace(" or ", "` or `")
            )
            yield f"**Returns** {what}. {self._described(f'what {name} returns', entry.description.strip())}"
        for entry in sections(item, "raises"):
            yield f"**Raises** `{entry.annotation}`. {entry.description.strip()}"
        for _, example in sections(item, "examples"):
            yield f"```pycon\n{example}\n```"

    def _class(self, name: str, item: Any) -> Iterator[str]:
        yield from self._callable(name, item)
        lineage = [*reversed(item.mro()), item]
        hidden = INTERNAL.union(*(base.members for base in lineage if base.name == "Layout"))
        hidden |= {parameter.name for parameter in parameters(item)}
        members = {}
        for base in lineage:
            # An override without a docstring does what the member that it overrides promised.
            members |= {key: member for key, member in base.members.items() if member.docstring or key not in members}
        listed = {key: meaning for base in lineage for key, meaning in attributes(base)}
        fields, methods, inherited = [], [], {}
        for key in dict.fromkeys([*members, *listed]):
            if (key.startswith("_") and key != "__getitem__") or (key in hidden and key not in listed):
                continue
            # A member that several classes share is described once, under the first.
            owner = next((base for base in lineage if key in dict(attributes(base))), None) or members[key].parent
            if (first := self._shown.setdefault(f"{owner.canonical_path}.{key}", item)) is not item:
                if first.name not in [base.name for base in lineage]:
                    inherited.setdefault(first.name, []).append(key.replace("__getitem__", "[index]"))
            elif key in listed or is_field(members[key]):
                fields.append((key, self._described(f"{name}.{key}", listed.get(key) or prose(members[key]))))
            else:
                methods.append(members[key])
        for first, keys in inherited.items():
            yield textwrap.fill(f"As in `{first}`: {', '.join(f'`{key}`' for key in keys)}.", 120)
        if fields:
            yield table(("Field", "Meaning"), fields)
        for method in methods:
            title = f"{item.name}.{method.name}".replace(".__getitem__", "[index]")
            yield f"#### {title}"
            yield from self._callable(title, method)


if __name__ == "__main__":
    reference = Reference()
    PAGE.write_text(reference.text, encoding="utf-8")
    if reference.gaps:
        raise SystemExit(f"These have no description: {', '.join(reference.gaps)}")
