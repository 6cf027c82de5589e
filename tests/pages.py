"""The parts of the manual's pages."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]


@cache
def tokens(page):
    return MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text(encoding="utf-8"))


def blocks(page, language="python"):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def tables(page):
    """Each as a list of rows, the head first."""
    found, inside = [], False
    for token in tokens(page):
        if token.type in ("table_open", "table_close"):
            inside = token.type == "table_open"
            found += [[]] * inside
        elif token.type == "tr_open":
            found[-1].append([])
        elif inside and token.type == "inline":
            found[-1][-1].append(token.content)
    return found
