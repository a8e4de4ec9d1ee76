"""Reads YAML as people save it, into a tree that keeps each scalar's text and each value's line."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from nightly.support.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_TEXT = 16 << 20

Address = tuple[str | int, ...]
_NULLS = ("", "~", "null", "Null", "NULL")
_LAYOUT = re.compile(r"[ \xa0-]*(?:[\w.-]+:[ \xa0]*)?")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True, slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    file: Path
    line: int

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def at(self, address: Address) -> "Node":
        """The node at that address, or the last one on the way that exists."""
        node = self
        for step in address:
            if isinstance(node.value, dict) and step in node.value:
                node = node.value[str(step)]
            elif isinstance(node.value, list) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
            elif step != 0:  # one value may stand for a list of one
                break
        return node

    def size(self) -> int:
        if isinstance(self.value, dict):
            return 1 + sum(child.size() for child in self.value.values())
        return 1 + sum(child.size() for child in self.value) if isinstance(self.value, list) else 1


def overlay(base: Node | None, top: Node) -> Node:
    """Mappings merge, the rest is replaced, and null removes."""
    if not isinstance(top.value, dict):
        return top
    under = base if base and isinstance(base.value, dict) else replace(top, value={})
    merged = dict(under.value) if isinstance(under.value, dict) else {}
    for key, child in top.value.items():
        if child.value is None:
            merged.pop(key, None)
        else:
            merged[key] = overlay(merged.get(key), child)
    return replace(under, value=merged)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}:1: larger than the limit of {MAX_BYTES >> 20} MiB; is this the right file?")
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 or UTF-16; save the file as UTF-8") from None


def decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    return data.decode(encoding)


def _tidy(line: str) -> str:
    """Text pasted from a web page has no-break spaces where YAML needs plain ones; those in a value stay."""
    line = line.rstrip(" \t\xa0")
    if "\xa0" in line and (layout := _LAYOUT.match(line)):
        return layout[0].replace("\xa0", " ") + line[layout.end() :]
    return line


def read(path: Path, problems: list[str]) -> Node:
    """Parses one file. Mistakes that leave it readable go to `problems`; the others are raised."""
    lines = [_tidy(line) for line in re.split(r"\r\n|\r|\n", read_text(path))]
    text = "\n".join(lines)
    try:
        return _Reader(path, text, problems).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: holds a control character; remove it") from None
    except yaml.MarkedYAMLError as error:
        index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        if "\t" in lines[index]:
            tabbed = sorted({index, *(number for number, line in enumerate(lines) if re.match(r" *\t", line))})
            raise UsageError(
                "\n".join(f"{path}:{n + 1}: YAML allows no tab here; use spaces" for n in tabbed)
            ) from None
        if lines[index].startswith("```"):
            raise UsageError(f"{path}:{index + 1}: remove the Markdown fence (```) round the YAML") from None
        hint = "; inside [ ] or { }, put quotes round a value with ${{ }}" if "${{" in lines[index] else ""
        context = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        raise UsageError(f"{path}:{index + 1}: not valid YAML: {error.problem}{context}{hint}") from None


class _Reader:
    """Works on the parser's events, so that a limit strikes before anything large is built."""

    def __init__(self, path: Path, text: str, problems: list[str]) -> None:
        self.path, self.problems = path, problems
        self.events: Iterator[Any] = yaml.parse(text, yaml.SafeLoader)
        self.anchors: dict[str, tuple[Node, int, int, int]] = {}
        self.values = self.characters = self.deepest = 0

    def document(self) -> Node:
        root = Node(None, self.path, 1)
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self.node(next(self.events), 0)
                if node.value is not None and root.value is not None:
                    raise UsageError(f"{node.where}: a second YAML document; remove the `---` or use two files")
                root = root if node.value is None else node
        return root

    def count(self, where: str, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise UsageError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > MAX_TEXT:
            raise UsageError(
                f"{where}: with aliases expanded, over the limit of {MAX_VALUES:,} values or {MAX_TEXT >> 20} MiB"
            )

    def node(self, event: Any, depth: int) -> Node:
        here = Node(None, self.path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise UsageError(f"{here.where}: no finished anchor &{event.anchor} comes before this alias")
            node, values, characters, height = self.anchors[event.anchor]
            self.count(here.where, values, characters, depth + height)
            return node
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = depth
        self.count(here.where, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            if re.search(r"[\0\ud800-\udfff]", event.value):
                raise UsageError(f"{here.where}: a backslash escape here gives no character; use single quotes")
            is_null = event.value in _NULLS and not event.style and not event.tag
            node = here if is_null else replace(here, value=event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(here, value=list(self.children(depth)))
        else:
            node = replace(here, value=self.mapping(depth))
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - values, self.characters - characters, self.deepest - depth
        self.deepest = max(self.deepest, deepest)
        return node

    def children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        lines: dict[str, int] = {}
        children = self.children(depth)
        for key, child in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                self.problems.append(f"{key.where}: a key must be text; put quotes round it")
            elif key.value == "<<":
                for merged in child.value if isinstance(child.value, list) else [child]:
                    if isinstance(merged.value, dict):
                        entries.update({name: node for name, node in merged.value.items() if name not in entries})
                    else:
                        self.problems.append(f"{key.where}: `<<` takes a mapping or a list of mappings")
            elif key.value in lines:
                self.problems.append(f"{key.where}: duplicate key {key.value!r}, first on line {lines[key.value]}")
            else:
                lines[key.value] = key.line
                entries[key.value] = replace(child, line=key.line)
        return entries
