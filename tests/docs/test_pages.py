"""Keeps the manual's links, commands, examples and quoted messages true."""

import ast
import re
import shlex
from typing import get_args

import pytest
import typer
from markdown_it import MarkdownIt

from nightly.cli import app
from nightly.config.load import load
from nightly.plan.planner import Planner
from nightly.records.record import Status
from tests.helpers import ROOT, VERSION
from tests.helpers.guides import shows

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))
NO_GUIDES = ("CHANGELOG.md", "architecture.md", "development.md", "performance.md")
GUIDES = [page for page in PAGES if page not in REFERENCE and page.name not in NO_GUIDES]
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
    listed = re.findall(r"(?m)^\| `([a-z]+)", (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(COMMANDS)


def test_every_command_line_in_the_manual_parses():
    scripts = (token.content for page in PAGES for token in tokens(page) if token.info == "sh")
    calls = [call for script in scripts for call in re.findall(r"(?m)^nightly ([^>&|\n]+)", script.replace("\\\n", ""))]
    assert len(calls) > 30
    for name, *arguments in (shlex.split(call, comments=True) for call in calls):
        assert not COMMANDS[name].make_context(name, arguments).args


def test_every_command_and_option_in_a_sentence_exists():
    spans = (child for page in PAGES for token in tokens(page) for child in token.children or ())
    calls = [span.content.split() for span in spans if span.type == "code_inline"]
    calls = [call[1:] for call in calls if call[0] == "nightly" and call[1:] and re.fullmatch(r"[a-z]+", call[1])]
    assert len(calls) > 50
    for name, *words in calls:
        known = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, (name, words)


def yaml_examples():
    """Those that extend a recipe or have an image with a context, and so are whole projects."""
    for page in (page for page in PAGES if page.name != "migrating.md"):  # which has a test of its own
        for number, token in enumerate(token for token in tokens(page) if token.info == "yaml"):
            if re.search(r"(?m)^extends: (?!.*team)|^ +context: ", token.content):
                yield pytest.param(token.content, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("text", list(yaml_examples()))
def test_every_whole_example_is_a_project(text, tmp_path):
    files = {
        "nightly.yml": text,
        "app/Dockerfile": "FROM scratch\nRUN --mount=type=cache,id=ccache,target=/ccache true",
    }
    files |= {"tests/test_a.py": "", "job.yml": "kind: Job", "kubernetes/job.yml": "kind: Job"}
    if "mylib" in text:
        fences = [token for token in tokens(ROOT / "docs/compiling.md") if token.type == "fence"]
        code = {token.info: token.content for token in fences}
        files |= {"mylib/Dockerfile": code["dockerfile"], "mylib/build.sh": code["bash"], "mylib/common/shard.py": ""}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    plan = Planner(load([tmp_path / "nightly.yml"]), tmp_path / "state").offline()
    assert plan.jobs and not [job.error for job in plan.jobs.values() if job.error]


def test_the_readmes_project_has_ten_lines():
    (project,) = (token.content for token in tokens(ROOT / "README.md") if token.info == "yaml")
    assert len(project.splitlines()) == 10


def messages_in_the_source():
    """Each string of the package, with `…` for what is filled in, and each line of the recipes' scripts."""
    for path in ROOT.glob("nightly/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
    for path in ROOT.glob("dockerfiles/**/*.sh"):
        yield from path.read_text(encoding="utf-8").splitlines()


def test_troubleshooting_quotes_only_messages_that_exist():
    quoted = re.findall(r"(?m)^### `(.*)`$", (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8"))
    messages = set(messages_in_the_source())
    assert len(quoted) > 20
    assert [text for text in quoted if not any(shows(message, text) for message in messages)] == []


def test_one_table_has_every_word_for_not_fine():
    listed = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/morning.md").read_text(encoding="utf-8"))
    not_fine = set(get_args(Status)) - {"built", "reused", "build", "reuse"}
    assert len(listed) == 9 and set(listed) == not_fine | {"held", "untested", "withdrawn", "stale"}


def test_the_changelog_begins_with_this_version_and_its_steps():
    headings = re.findall(r"(?m)^###? (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    assert headings[:2] == [VERSION, "To upgrade"]


@pytest.mark.parametrize(("pages", "most"), [(GUIDES, 18_000), (REFERENCE, 8_000)], ids=["guides", "reference"])
def test_the_manual_stays_short(pages, most):
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= most
