"""Reads YAML as people save it, into a tree that keeps each scalar's text and each value's line."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nightly.support.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_TEXT = 16 << 20

Address = tuple[str | int, ...]  # the keys and list indexes that lead to a value
_NULL = "tag:yaml.org,2002:null"
_LAYOUT = re.compile(r"[ \xa0-]*(?:[\w.-]+:[ \xa0]*)?")


class Unquoted(str):
    """A value that was typed without quotes, which an expression may take for a number or a boolean."""


class Mistake(NamedTuple):
    """Something wrong in a configuration, and the address of the value at fault."""

    address: Address
    message: str


@dataclass(frozen=True, slots=True)
class Node:
    """A YAML value, with the file and line where it was written."""

    value: "str | list[Node] | dict[str, Node] | None"
    file: Path
    line: int
    is_blank: bool = False  # nothing was written, not even `null`

    @property
    def where(self) -> str:
        """The file and line, as a message names them."""
        return f"{self.file}:{self.line}"

    @property
    def entries(self) -> "dict[str, Node]":
        """A mapping's keys and values. Anything else has none."""
        return self.value if isinstance(self.value, dict) else {}

    def plain(self) -> Any:
        """The value as ordinary dicts, lists and strings."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def at(self, address: Address) -> "Node":
        """The node at that address, or the last one on the way that exists."""
        node = self
        for step in address:
            if step in node.entries:
                node = node.entries[str(step)]
            elif isinstance(node.value, list) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
            elif step != 0:  # one value may stand for a list of one
                break
        return node

    @property
    def children(self) -> "Iterable[Node]":
        """A list's items, or a mapping's values."""
        return self.value if isinstance(self.value, list) else self.entries.values()

    def size(self) -> int:
        """The number of values in this one, itself included."""
        return 1 + sum(child.size() for child in self.children)


def overlay(base: Node | None, top: Node) -> Node:
    """Lays `top` over `base`: mappings merge, anything else is replaced, and null removes a key."""
    if not isinstance(top.value, dict):
        return top
    under = base if base and isinstance(base.value, dict) else replace(top, value={})
    merged = dict(under.entries)
    for key, child in top.value.items():
        if child.value is None:
            merged.pop(key, None)
        else:
            merged[key] = overlay(merged.get(key), child)
    return replace(under, value=merged)


def read_text(path: Path) -> str:
    """Gives a small file's text, or raises a UsageError that says why it cannot be read."""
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
    """Gives the text in UTF-8, UTF-16 or UTF-32 bytes. YAML tells these apart by the same rule as JSON."""
    return data.decode(json.detect_encoding(data))


def _tidy(line: str) -> str:
    """Text pasted from a web page has no-break spaces where YAML needs plain ones; those in a value stay."""
    line = line.rstrip(" \t\xa0")
    return _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), line, count=1)


def read(path: Path, problems: list[str]) -> Node:
    """Parses one file. Mistakes that leave it readable go to `problems`; the others are raised."""
    lines = [_tidy(line) for line in re.split(r"\r\n|\r|\n", read_text(path))]
    text = "\n".join(lines)
    try:
        return _Loader(text, path, problems).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: holds a control character; remove it") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_error(path, lines, error)) from None


def _syntax_error(path: Path, lines: list[str], error: yaml.MarkedYAMLError) -> str:
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if "\t" in lines[index]:
        tabbed = [number for number, line in enumerate(lines) if number == index or re.match(r" *\t", line)]
        return "\n".join(f"{path}:{number + 1}: YAML allows no tab here; use spaces" for number in tabbed)
    if lines[index].startswith("```"):
        return f"{path}:{index + 1}: remove the Markdown fence (```) round the YAML"
    hint = "; inside [ ] or { }, put quotes round a value with ${{ }}" if "${{" in lines[index] else ""
    context = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{path}:{index + 1}: not valid YAML: {error.problem}{context}{hint}"


def _is_blank(composed: yaml.Node) -> bool:
    return composed.tag == _NULL and not composed.value


class _Loader(yaml.SafeLoader):
    """PyYAML's composer, which here also makes a Node of each value and stops as soon as a limit is passed."""

    def __init__(self, text: str, path: Path, problems: list[str]) -> None:
        super().__init__(text)
        self._path, self._problems = path, problems
        self._nodes: dict[yaml.Node, Node] = {}
        self._values = self._characters = self._depth = 0

    def document(self) -> Node:
        """The file's one document. Empty ones, such as a closing `---` makes, do not count."""
        documents = []
        while self.check_node():
            composed = self.get_node()
            if composed and self._nodes[composed].value is not None:
                documents.append(self._nodes[composed])
        if len(documents) > 1:
            raise UsageError(f"{documents[1].where}: a second YAML document; remove the `---` or use two files")
        return documents[0] if documents else Node(None, self._path, 1)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        here = Node(getattr(event, "value", None), self._path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            anchored = self.anchors.get(event.anchor or "")
            if anchored is None or anchored not in self._nodes:
                raise UsageError(f"{here.where}: no finished anchor &{event.anchor} comes before this alias")
            self._count(self._nodes[anchored], self._depth, here)
            return super().compose_node(parent, index)

        self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again, and PyYAML does not
        self._count(here, self._depth, here)
        self._depth += 1
        composed: Any = super().compose_node(parent, index)
        self._depth -= 1
        self._nodes[composed] = replace(here, value=self._value(composed, here), is_blank=_is_blank(composed))
        return composed

    def _count(self, node: Node, depth: int, here: Node) -> None:
        """Counts a value and all that is in it. An alias counts each time, since the readers will expand it."""
        self._values += 1 + len(node.entries)
        self._characters += len(node.value) if isinstance(node.value, str) else sum(map(len, node.entries))
        if depth > MAX_DEPTH:
            raise UsageError(f"{here.where}: nested deeper than the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES or self._characters > MAX_TEXT:
            limit = f"{MAX_VALUES:,} values or {MAX_TEXT >> 20} MiB"
            raise UsageError(f"{here.where}: with aliases expanded, over the limit of {limit}")
        for child in node.children:
            self._count(child, depth + 1, here)

    def _value(self, composed: yaml.Node, here: Node) -> str | list[Node] | dict[str, Node] | None:
        if isinstance(composed, yaml.SequenceNode):
            return [self._nodes[child] for child in composed.value]
        if isinstance(composed, yaml.MappingNode):
            return self._mapping([(self._nodes[key], self._nodes[child]) for key, child in composed.value])
        if re.search(r"[\0\ud800-\udfff]", composed.value):
            raise UsageError(f"{here.where}: a backslash escape here gives no character; use single quotes")
        if composed.tag == _NULL:
            return None
        return str(composed.value) if getattr(composed, "style", None) else Unquoted(composed.value)

    def _mapping(self, pairs: list[tuple[Node, Node]]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key, child in pairs:
            if not isinstance(key.value, str):
                self._problems.append(f"{key.where}: a key must be text; put quotes round it")
            elif key.value == "<<":
                for merged in child.value if isinstance(child.value, list) else [child]:
                    if isinstance(merged.value, dict):
                        entries.update({name: node for name, node in merged.value.items() if name not in entries})
                    else:
                        self._problems.append(f"{key.where}: `<<` takes a mapping or a list of mappings")
            elif key.value in lines:
                self._problems.append(f"{key.where}: duplicate key {key.value!r}, first on line {lines[key.value]}")
            else:
                lines[key.value] = key.line
                entries[str(key.value)] = replace(child, line=key.line)
        return entries
