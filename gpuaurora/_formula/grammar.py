"""Parses a formula with formulaic, after replacing its names, strings and expressions by placeholder symbols.

On the raw text, formulaic would take a column named ``1`` for the intercept, give ``CD4+`` and ``CD4-`` one Python
name, and misparse a bracket inside a string.
"""

import ast
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

from gpuaurora._batch.arguments import check_width
from gpuaurora._formula.design import DesignBuilder
from gpuaurora._formula.factor import Factor
from gpuaurora._formula.syntax import Names, quoted
from gpuaurora._formula.table import FrameReader
from gpuaurora._status import callers_level

_QUOTED = re.compile(r"""`([^`]*)`|(?:\b[rR])?(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")
_SYMBOL = re.compile(r"_quoted_\d+_")
NAMELESS = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")  # the names that file readers give a saved index


class _Reader:
    def __init__(self, formula: str, table: FrameReader, context: Mapping[str, Any]) -> None:
        self.formula, self.names = formula, Names(table, context)
        self.factors: dict[str, Factor] = {}  # by symbol
        self._symbols: dict[str, str] = {}  # by canonical text
        self._written: set[str] = set()  # the columns that are named, and not just taken in by a dot
        self._scope: dict[str, list[str]] = {"__formulaic_variables_used_lhs__": []}

    def _hide(self, match: re.Match[str]) -> str:
        symbol = f"_quoted_{len(self.names.columns) + len(self.names.strings)}_"
        if match[1] is None:
            self.names.strings[symbol] = ast.literal_eval(match[0])
        else:
            self.names.columns[symbol] = match[1]
        return f" {symbol} "

    def _show(self, match: re.Match[str]) -> str:
        strings = self.names.strings
        return repr(strings[match[0]]) if match[0] in strings else quoted(self.names.columns.get(match[0], match[0]))

    def _symbol(self, factor: Factor) -> str:
        symbol = self._symbols.setdefault(factor.written, f"_factor_{len(self._symbols)}_")
        self.factors.setdefault(symbol, factor)
        return symbol

    def _bare(self, name: str) -> str:
        column = self.names.column(name)
        return self._symbol(Factor(str(column), f"`{column}`", self.names.bare(column), self.names.context))

    def _token(self, token: Token) -> Token:
        text = token.token
        if token.kind is Token.Kind.PYTHON:
            label = _SYMBOL.sub(self._show, text)
            return Token(self._symbol(Factor(label, label, self.names.resolve(text), self.names.context)), kind="name")
        if token.kind is not Token.Kind.NAME:
            return token
        if text in self.names.strings:
            raise ValueError(f"a string is no term: for the column, write `{self.names.strings[text]}` in backticks")
        self._written.add(name := self.names.columns.get(text, text))
        return Token(self._bare(name), kind="name")

    def _text(self, node: Any) -> str:
        """Part of the formula, as Python would have it."""
        if not isinstance(node, ASTNode):
            return self.factors[node.token].in_python if node.token in self.factors else node.token
        parts = [f"({self._text(arg)})" if isinstance(arg, ASTNode) else self._text(arg) for arg in node.args]
        symbol = {"^": "**", ":": "*"}.get(node.operator.symbol, node.operator.symbol)
        return f" {symbol} ".join(parts) if len(parts) == 2 else symbol + "".join(parts)

    def _terms(self, node: Any) -> set[Any]:
        """The terms that `node` expands to, without the intercept."""
        return {term for term in node.to_terms(context=self._scope) if str(term) != "1"}

    def _check(self, node: ASTNode) -> None:
        """Refuse an operator that looks like arithmetic but would silently change no term, as in ``x**2``."""
        symbol, args = node.operator.symbol, list(node.args)
        shown: Any = node
        if symbol in ("**", "^"):
            count, power = len(self._terms(args[0])), getattr(args[1], "token", "")
            is_lost = count < 2
            orders = range(1, min(int(power), count) + 1) if power.isdecimal() else ()
            check_width(sum(math.comb(count, order) for order in orders), "the formula")
        elif symbol in ("*", ":"):
            is_lost = all(isinstance(arg, Token) for arg in args) and args[0] == args[1]
        elif symbol == "-" and (removed := self._terms(args[-1])):
            # A dot has already left out the columns that the call names elsewhere.
            has_dot = any(part.operator.symbol == "." for part in _operations(args[0]))
            is_lost = len(args) == 1 or not (has_dot or removed & self._terms(args[0]))
            last = args[0]
            while isinstance(last, ASTNode) and last.operator.symbol in "+-":
                last = list(last.args)[-1]
            shown = ASTNode(node.operator, [last, args[1]] if len(args) == 2 and last != "1" else args[-1:])
        else:
            is_lost = False
        if is_lost:
            raise ValueError(
                f"in the formula {self.formula!r}, {symbol} acts on terms and would change nothing; "
                f"for arithmetic, write I({self._text(shown)})"
            )

    def _check_columns(self, response: str | None, terms: Any) -> None:
        """Refuse a response that is also a term, and warn if ``.`` takes in what looks like a saved index."""
        symbols = [[part.expr for part in term.factors] for term in terms]
        if response is not None and [response] in symbols:
            raise ValueError(f"the response {self.factors[response].label} is also a term, and would explain itself")
        for symbol in dict.fromkeys(symbol for term in symbols for symbol in term if symbol in self.factors):
            name = self.factors[symbol].expression.column
            if not isinstance(name, str) or name in self._written or not NAMELESS.fullmatch(name):
                continue
            if self.names.table.frame.get_column(name).is_unique().all():  # as the labels of rows are
                message = (
                    f"the . in the formula takes in the column {name!r}, which looks like an index that was saved with "
                    f"the file: drop it, or write - `{name}` to leave it out, or + `{name}` if it is meant"
                )
                warnings.warn(message, UserWarning, stacklevel=callers_level())

    def _response(self, tree: Any, has_table: bool) -> str | None:
        """The response's symbol, or None if a table has the responses. It raises for a formula of any other form."""
        sides = list(tree.args) if isinstance(tree, ASTNode) and tree.operator.symbol == "~" else []
        form = (
            '"~ terms", since response= gives the responses,' if has_table else '"response ~ terms", with one response'
        )
        shape = f'the formula must be {form} and {"have " * has_table}no "|", not {self.formula!r}'
        if len(sides) != 2 - has_table or any(node.operator.symbol in "|~" for node in _operations(sides[-1])):
            raise ValueError(shape + "; for a table of responses, pass response=" * (len(sides) == 1 != 2 - has_table))
        if has_table:
            return None
        if isinstance(sides[0], ASTNode) or sides[0].token not in self.factors:
            raise ValueError(f"{shape}; for arithmetic, write I({self._text(sides[0])}) ~ ...")
        return sides[0].token

    def sides(self, taken: Collection[Any], has_table: bool) -> tuple[Any, Any]:
        parser = DefaultFormulaParser()
        tokens = [self._token(token) for token in parser.get_tokens(_QUOTED.sub(self._hide, self.formula))]
        tree: Any = parser.get_ast_from_tokens(tokens, context={})
        response, operations = self._response(tree, has_table), list(_operations(list(tree.args)[-1]))
        if any(node.operator.symbol == "." for node in operations):
            used = {*taken, *(self.factors[response].columns if response else ())}
            others = [name for name in self.names.table.names if name not in used]
            check_width(len(others), "the formula")
            self._scope["__formulaic_variables_available__"] = [self._bare(name) for name in others]
        for node in operations:
            self._check(node)
        terms: Any = parser.get_terms_from_ast(tree, context=self._scope)
        left, right = (terms.lhs, terms.rhs) if response else (None, getattr(terms, "root", terms))
        self._check_columns(response, right)
        return left, sorted(right, key=lambda term: term.degree > 0)


def _operations(tree: Any) -> Iterator[ASTNode]:
    """The operator nodes of a tree. It does not recurse, since a long sum is a deep tree."""
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), ASTNode):
            yield node
            waiting += node.args


def parse(
    formula: str, table: FrameReader, taken: Collection[Any], context: Mapping[str, Any], has_table: bool
) -> tuple[DesignBuilder | None, DesignBuilder]:
    """The response, unless the call `has_table` of them, and the terms.

    A ``.`` stands for the columns that are neither in the response nor `taken`.
    """
    if not isinstance(formula, str):
        raise TypeError(f'formula must be text such as "y ~ x", not {type(formula).__name__}')
    reader = _Reader(formula, table, context)
    try:
        response, terms = reader.sides(taken, has_table)
    except (FormulaicError, SyntaxError) as error:
        cause = re.sub(r"`_factor_\d+_`", lambda match: reader.factors[match[0][1:-1]].in_python, str(error))
        odd = [name for name in map(str, table.names) if quoted(name) != name and name.strip() and name in formula]
        mend = (
            f"Write the column `{max(odd, key=len)}` in backticks"
            if odd
            else "Arithmetic and other Python go inside I(...)"
        )
        raise ValueError(
            f"the formula {formula!r} cannot be read: {cause.splitlines()[0].rstrip('.')}. {mend}"
        ) from None
    return (
        None if has_table else DesignBuilder(SimpleFormula(list(response), _ordering="none"), reader.factors),
        DesignBuilder(SimpleFormula(terms, _ordering="none"), reader.factors),
    )
