import yaml

from nightly.config import dump
from nightly.config.load import load
from tests.helpers.extending import TEN_LINES, signature


def test_the_printed_configuration_loads_to_the_same_project(write):
    mine = """\
variants:
  wheels:
    matrix: {n: [0, "0", 3.10, "1e3", no, "2026-01-01"], include: [{n: 0, empty: ""}]}
    cell: ${{ matrix.cuda }}-${{ matrix.n }}-${{ matrix.n && 'true' || 'false' }}
vars: {script: "set -x\\n  make é\\n", twice: "yes"}
"""
    for project in (write(TEN_LINES + mine), write("extends: [wheels, no-gpu]", "plain.yml")):
        flat = write(dump.as_yaml(load([project])), "elsewhere/flat.yml")
        assert load([flat]).config == load([project]).config
        assert signature(flat) == signature(project)
    assert "allow-skip: ${{ vars.allow-untested }}" in flat.read_text() and "extends" not in flat.read_text()


def test_the_printed_configuration_has_no_secret(write):
    text = "sources: {a: {git: 'https://me:hunter2-secret@example.com/a'}}\nnotify: {url: 'https://example.com/hook'}"
    printed = yaml.safe_load(dump.as_yaml(load([write(text)])))
    assert printed == {"sources": {"a": {"git": "https://***@example.com/a"}}, "notify": {"url": "***"}}
