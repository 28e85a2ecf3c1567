"""What the manual names must exist: pages, headings, files, commands and options."""

import argparse
import re

import pytest
from tests.docs.manual import (
    PAGES,
    PROJECT,
    README,
    list_anchors,
    list_code_blocks,
    list_code_spans,
    list_links,
)

from phacobox.cli.arguments import build_parser

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
OPTION = r"(?<![\w-])--[a-z][a-z-]*"
PROJECT_PATH = r"(?<![\w/.-])(?:appliance|deploy|firmware|models|tests|tools|\.ci)/[\w/.-]*\w"


def list_snippets(page):
    lines = (x for b in list_code_blocks(page) if b.language == "sh" for x in b.text.splitlines())
    return [*list_code_spans(page), *(line.partition(" # ")[0] for line in lines)]


def get_subcommands(parser):
    groups = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    return next((group.choices for group in groups), {})


@each_page
def test_links_resolve(page):
    for link in list_links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_every_page_and_image_is_linked():
    def targets(page):
        return {(page.parent / link.partition("#")[0]).resolve() for link in list_links(page)}

    assert {page.resolve() for page in PAGES[1:]} <= targets(README)
    assert {x.resolve() for x in PROJECT.glob("docs/*")} <= set().union(*map(targets, PAGES))


@each_page
def test_commands_and_their_options_exist(page):
    top = build_parser()
    for snippet in list_snippets(page):
        if found := re.search(r"(?:^|[ /])phacobox ([a-z].*)", snippet):
            parser, words = top, found[1].split()
            while words and get_subcommands(parser):
                parser = get_subcommands(parser).get(words.pop(0))
                assert parser, snippet
            assert {*re.findall(OPTION, found[1])} <= parser._option_string_actions.keys(), snippet


@each_page
def test_files_and_tools_exist(page):
    for snippet in list_snippets(page):
        for path in re.findall(PROJECT_PATH, snippet):
            assert (PROJECT / path).exists(), snippet
        if found := re.search(r"-m (tools[\w.]+)(.*)", snippet):
            module_path = PROJECT / found[1].replace(".", "/")
            files = [*module_path.glob("*.py")] or [module_path.with_suffix(".py")]
            source = "".join(file.read_text("utf-8") for file in files)
            assert all(option in source for option in re.findall(OPTION, found[2])), snippet


def test_every_command_is_in_the_manual():
    text = "\n".join(snippet for page in PAGES for snippet in list_snippets(page))
    for name, parser in get_subcommands(build_parser()).items():
        for action in get_subcommands(parser) or [""]:
            assert f"phacobox {name} {action}".strip() in text
