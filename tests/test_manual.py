"""The Markdown pages: their links lead somewhere, and the command line accepts their commands."""

import re
import shlex
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from dflash2.cli import parse

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("src/**/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# At the start of a command, after any variables, or as a module.
COMMAND = re.compile(r"(?:(?:^|[;|&]) *(?:\w+=\S+ +)*(?:dflash2|\./run)|-m dflash2) (.*)", re.MULTILINE)
ASSIGNMENT = re.compile(r'^(\w+)="(.*)"$', re.MULTILINE)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    blocks = tokens(page)
    headings = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "heading_open"]
    titles = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [part for block in tokens(page) for part in block.children or ()]
    links = [part.attrs.get("href") or part.attrs["src"] for part in inline if part.type in ("link_open", "image")]
    return [link for link in links if not resolves(page, urlsplit(link))]


def resolves(page, link):
    if link.scheme:
        return True
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or link.fragment in anchors(target))


def commands(page):
    """The arguments of each `dflash2` command in a code block, with the page's shell variables filled in."""
    blocks = [block for block in tokens(page) if block.type in ("fence", "code_block") and block.info in ("sh", "")]
    script = "".join(block.content for block in blocks).replace("\\\n", " ")
    variables = dict(ASSIGNMENT.findall(script))
    script = re.sub(r"\$(\w+)", lambda used: variables.get(used[1], used[0]), script)
    for line in COMMAND.findall(script):
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        arguments = []
        for word in words:
            if not word.strip(";|&<>"):
                break
            arguments.append(word)
        if "$@" not in arguments:  # the body of a shell function is not a whole command
            yield arguments


def refused_commands(page):
    refused = []
    for arguments in commands(page):
        try:
            parse(arguments)
        except SystemExit as stopped:
            if stopped.code:  # --help exits too
                refused.append(shlex.join(arguments))
    return refused


@every_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@every_page
def test_commands_parse(page):
    assert refused_commands(page) == []


def test_mistakes_in_a_page_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# How `auto` drafts?\n\n"
        "| [good](#how-auto-drafts) [bad](page.md#gone) | ![chart](gone.svg) [outside](https://example.org/#a) |\n"
        "|---|---|\n\n"
        "```sh\n"
        'SETS="--dataset gsm8k"\n'
        "dflash2 bench $SETS --prompts 2 > out.txt  # it's good\n"
        "A=1 ./run serve \\\n    --gone\n"
        "torchrun -m dflash2 train --out\n"
        "```\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.svg"]
    assert refused_commands(page) == ["serve --gone", "train --out"]
