"""Decides what each name in a term's Python stands for: a column, a function or a constant."""

import ast
import builtins
import copy
import keyword
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from gpuaurora._formula.table import FrameReader

ROLE = "the formula"
_REFUSED = {
    "lag": "would follow the frame's row order across groups: shift the column in the frame instead",
    "offset": "is not a term here: put the offset in a column, and name it in offset=",
    "cbind": "is not a response here: write I(successes / trials) ~ ..., and name the trials in weights=",
    "factor": "is written C() here",
    "Q": "takes a column's name in quotes",
}
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def quoted(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


@dataclass
class Expression:
    """A term's Python, as a syntax tree. A column is a variable named in backticks, so it shadows no function."""

    tree: ast.expr
    columns: dict[str, Any] = field(default_factory=dict)  # by variable
    as_values: set[Any] = field(default_factory=set)  # the columns that are used other than by C() or a method
    is_elementwise: bool = True  # as far as its text shows

    @property
    def column(self) -> Any:
        """The name of the column, if the expression is just one column. Else None."""
        return self.columns.get(self.tree.id) if isinstance(self.tree, ast.Name) else None

    @property
    def is_levels(self) -> bool:
        """Whether it is ``C(column, ...)``, and reads nothing else."""
        match self.tree:
            case ast.Call(func=ast.Name("C"), args=[ast.Name(variable), *_]):
                return self.is_elementwise and list(self.columns) == [variable]
        return False

    def canonical(self) -> str:
        """Text that is the same for equivalent spellings, such as ``np.log(x)`` and ``log(x)``."""
        tree = copy.deepcopy(self.tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id.startswith("`"):
                node.id = quoted(node.id[1:-1])
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _of_numpy(node.func):
                node.func = ast.Name(node.func.attr)
        return ast.unparse(tree)


def _of_numpy(node: ast.Attribute) -> Any:
    return getattr(np, node.attr, None) if getattr(node.value, "id", None) == "np" else None


class Names:
    """What a formula may refer to."""

    def __init__(self, table: FrameReader, context: Mapping[str, Any]) -> None:
        self.table, self.context = table, dict(context)
        self.columns: dict[str, str] = {}  # the symbols that stand for names in backticks
        self.strings: dict[str, str] = {}  # and those for strings
        # pandas may name a column by a number, and Python reads the micro sign as a Greek mu.
        self.known = {unicodedata.normalize("NFKC", str(name)): name for name in table.names}
        self.known |= {str(name): name for name in table.names} | {name: name for name in table.names}

    def column(self, name: Any) -> Any:
        if name not in self.known:
            raise ValueError(self.table.absent(name, ROLE))
        return self.known[name]

    def bare(self, column: Any) -> Expression:
        return Expression(ast.Name(f"`{column}`", ast.Load()), {f"`{column}`": column}, {column})

    def resolve(self, source: str) -> Expression:
        tree = ast.parse(source, mode="eval").body
        resolver = _Resolver(self, tree)
        resolver.found.tree = resolver.visit(tree)
        return resolver.found


class _Resolver(ast.NodeTransformer):
    def __init__(self, names: Names, tree: ast.expr) -> None:
        self.names, self.found, self._holds_values = names, Expression(tree), True
        nodes = list(ast.walk(tree))
        self._local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self.found.is_elementwise = not any(isinstance(node, (*_SCOPES, ast.Subscript, ast.MatMult)) for node in nodes)

    def _column(self, name: Any) -> ast.expr:
        column = self.names.column(name)
        self.found.columns[f"`{column}`"] = column
        if self._holds_values:
            self.found.as_values.add(column)
        return ast.Name(f"`{column}`", ast.Load())

    def _as_labels(self, node: ast.expr) -> ast.expr:
        before, self._holds_values = self._holds_values, False
        node, self._holds_values = self.visit(node), before
        return node

    def _is_provided(self, name: str) -> bool:
        is_own = name in self.names.context or name not in TRANSFORMS
        self.found.is_elementwise &= not is_own
        return name in self.names.context or name in TRANSFORMS or hasattr(builtins, name)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.names.strings:
            return ast.Constant(self.names.strings[node.id])
        if node.id in self._local:
            return node
        if node.id in self.names.columns or node.id in self.names.known or not self._is_provided(node.id):
            return self._column(self.names.columns.get(node.id, node.id))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if (dotted := ast.unparse(node)) in self.names.known:  # such as Sepal.Length
            return self._column(dotted)
        owner = getattr(node.value, "id", "")
        if owner in ("np", "contr") or isinstance(self.names.context.get(owner), ModuleType):
            known = _of_numpy(node)
            self.found.is_elementwise &= owner == "contr" or known is np.where or isinstance(known, np.ufunc | float)
            return node
        self.found.is_elementwise = False
        node.value = self._as_labels(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = getattr(node.func, "id", None)
        built_in = None if name in self.names.context else name
        if built_in in ("I", "Q") and len(node.args) == 1 and not node.keywords:
            inner = self.visit(node.args[0])
            if name == "I":
                return inner
            if isinstance(inner, ast.Constant):
                return self._column(inner.value)
        if built_in in _REFUSED:
            raise ValueError(f"{name}() {_REFUSED[str(name)]}")
        if name is None:
            node.func = self.visit(node.func)
        elif not self._is_provided(name):
            raise ValueError(f"the formula calls {name}(), which is unknown: pass context={{{name!r}: {name}}}")
        node.args = [self._as_labels(arg) if built_in == "C" else self.visit(arg) for arg in node.args]
        node.keywords = [self.visit(each) for each in node.keywords]
        return node


class _Router(ast.NodeTransformer):
    def __init__(self) -> None:
        self._calls = 0

    def _through(self, hook: str, key: str | int, *args: ast.expr, keywords: Any = ()) -> ast.expr:
        return ast.Call(ast.Name(hook, ast.Load()), [ast.Constant(key), *args], list(keywords))

    def visit(self, node: Any) -> Any:
        if isinstance(node, _SCOPES):  # which run many times, on parts of a column
            return node
        node = self.generic_visit(node)
        if isinstance(node, ast.BinOp):
            return self._through("<binary>", type(node.op).__name__, node.left, node.right)
        if isinstance(node, ast.UnaryOp):
            return self._through("<unary>", type(node.op).__name__, node.operand)
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._through("<binary>", type(node.ops[0]).__name__, node.left, node.comparators[0])
        if isinstance(node, ast.Call):
            self._calls += 1
            return self._through("<call>", self._calls, node.func, *node.args, keywords=node.keywords)
        return node


def routed(expression: Expression) -> Any:
    """Code that hands each operator and call to ``<binary>``, ``<unary>`` or ``<call>``, with its name or number."""
    tree = ast.Expression(_Router().visit(copy.deepcopy(expression.tree)))
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")
