"""The pages of the manual, parsed."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

PROJECT = Path(__file__).parents[2]
README = PROJECT / "README.md"
PAGES = [
    README,
    PROJECT / "CHANGELOG.md",
    *sorted(PROJECT.glob("docs/*.md")),
    *PROJECT.glob("models/*/weights/*.md"),
]
FILE_KINDS = ("csv", "toml", "json", "ini", "text")


class CodeBlock(NamedTuple):
    """From a fence such as ```sh tested-by tests/x.py::test_y, or ```csv steps.csv."""

    language: str
    mark: str
    detail: str
    text: str


def list_code_blocks(page):
    found = (token for token in _parse_tokens(page) if token.type in ("fence", "code_block"))
    return [CodeBlock(*[*token.info.split(), "", "", ""][:3], token.content) for token in found]


def list_code_spans(page):
    return [token.content for token in _parse_inline_tokens(page) if token.type == "code_inline"]


def list_links(page):
    addresses = [
        token.attrGet("href") or token.attrGet("src") for token in _parse_inline_tokens(page)
    ]
    addresses += re.findall(r'<img src="(.+?)"', page.read_text("utf-8"))
    return [address for address in addresses if address and "://" not in address]


def list_anchors(page):
    """As GitHub makes them from headings."""
    tokens = _parse_tokens(page)
    titles = (tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _parse_inline_tokens(page):
    return [child for token in _parse_tokens(page) for child in token.children or ()]
