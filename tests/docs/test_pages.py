"""Keeps the manual's links, and the commands that it shows, true."""

import re
import shlex

import pytest
import typer
from markdown_it import MarkdownIt

from nightly.cli import app
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    addresses = (child.attrs.get("href") or child.attrs.get("src") for child in inline)
    return [address for address in addresses if address and "://" not in address]


def anchors(page):
    """As GitHub makes them from the headings."""
    parsed = tokens(page)
    headings = (parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, links(page))) == []


def test_the_readme_lists_every_page_and_the_reference_every_command():
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} <= set(links(ROOT / "README.md"))
    listed = re.findall(r"(?m)^\| `([a-z]+)", (ROOT / "docs/commands.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(COMMANDS)


def test_every_command_line_in_the_manual_parses():
    blocks = (token.content for page in PAGES for token in tokens(page) if token.info == "sh")
    calls = [call for block in blocks for call in re.findall(r"(?m)^nightly ([^>&|\n]+)", block.replace("\\\n", ""))]
    assert len(calls) > 30
    for name, *arguments in (shlex.split(call, comments=True) for call in calls):
        assert not COMMANDS[name].make_context(name, arguments).args


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES if page.name != "CHANGELOG.md") <= 18_000
