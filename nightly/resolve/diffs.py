"""Reads as much of a patch file as it takes to see where `git apply` would not do what its author did."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_COMMIT = re.compile(rb"^(?=From [0-9a-f]{40,64} Mon Sep 17 00:00:00 2001$|commit [0-9a-f]{40,64}\b)", re.MULTILINE)
_A_DIFF = re.compile(rb"^(diff --git |\+\+\+ )", re.MULTILINE)
_AS_GIT_DOES = "write it with plain `git diff --binary` or `git format-patch`"
# git passes over these lines without a word.
_IGNORED = {
    r"diff --(cc|combined) ": f"has a merge's combined diff; {_AS_GIT_DOES}",
    r"(Only in .*: |Binary files .* differ$|File .* is a .* while file )": (
        f"names a file and lacks its content; {_AS_GIT_DOES}"
    ),
    r"Submodule \S+ [0-9a-f]+\.\.|index [0-9a-f.]+ 160000$|(new|deleted) file mode 160000$": (
        "moves a submodule, which a file cannot do; push the commit to a branch, and `pick` that"
    ),
}


class _Hunk(NamedTuple):
    first_line: int
    context: int  # the number of lines that it leaves as they are
    adds: bool
    header: str
    body: list[str]


def _hunks(diff: bytes) -> list[_Hunk]:
    return [part for part in _parts(diff) if isinstance(part, _Hunk)]


def _parts(diff: bytes) -> Iterator[_Hunk | str]:
    """Yields each hunk, and each line that lies outside them."""
    lines = iter(os.fsdecode(diff).split("\n"))
    for line in lines:
        if not (header := _HUNK.match(line)):
            yield line
            continue
        start, old, _, new = map(int, header.groups("1"))
        first_line = start + 1 if start and not old else start  # an insertion names the line before it
        lines_after, context, body = new, 0, []
        while (old > 0 or new > 0) and (text := next(lines, None)) is not None:
            body.append(text)
            old -= text[:1] in ("", " ", "-")
            new -= text[:1] in ("", " ", "+")
            context += text[:1] in ("", " ")
        yield _Hunk(first_line, context, lines_after > context, line, body)


def with_line_ends_of(folder: Path, diff: bytes) -> bytes:
    """Gives CRLF to the changes of files that have it. An editor saves a whole patch with one kind of line end."""
    lines: list[tuple[str, bool]] = []  # each with whether its file has CRLF
    has_crlf = False
    for part in _parts(diff):
        if isinstance(part, _Hunk):
            lines += [(part.header, False), *((line or " ", has_crlf) for line in part.body)]
            continue
        if part.startswith("--- "):
            has_crlf = _has_crlf(folder, part)
        lines.append((part, False))
    written = []
    for (line, needs_cr), (following, _) in itertools.pairwise(lines):
        has_no_end = "\\" in (line[:1], following[:1])  # as in "\ No newline at end of file"
        written.append(line.removesuffix("\r") + "\r\n" if needs_cr and not has_no_end else line + "\n")
    return os.fsencode("".join(written))


def _has_crlf(folder: Path, header: str) -> bool:
    name = header.removeprefix("--- ").partition("\t")[0]
    if name.startswith('"'):  # as in C
        name = os.fsdecode(
            os.fsencode(name.strip('"')).decode("unicode_escape", "replace").encode("latin-1", "replace")
        )
    path = folder / name.partition("/")[2]
    content = path.read_bytes() if os.path.isfile(path) else b""
    return 0 < content.count(b"\r\n") == content.count(b"\n")


def what_git_would_misread(diff: bytes) -> str | None:
    """Says what would be dropped or would land elsewhere, and how to mend it."""
    hunks, lines = _hunks(diff), [part for part in _parts(diff) if isinstance(part, str)]
    for pattern, problem in _IGNORED.items():
        if any(re.match(pattern, line) for line in lines):
            return problem
    if any(not hunk.context and hunk.first_line > 1 for hunk in hunks):
        return f"has no lines of context, so nothing shows where it belongs; {_AS_GIT_DOES}"
    if _lacks_prefixes(lines):
        return f"has paths without the `a/` and `b/` before them; {_AS_GIT_DOES}, and without `diff.noprefix`"
    return None


def _lacks_prefixes(lines: list[str]) -> bool:
    """git drops each path's first folder, which is right only if the two sides differ in it."""
    headers = [line.removeprefix("diff --git ") for line in lines if line.startswith("diff --git ")]
    if not headers:
        return _plain_diff_lacks_prefixes(lines)
    # A move between two folders looks like a pair of prefixes, but its own line has the whole path.
    moved = tuple(line.split(" ", 2)[2] + " " for line in lines if re.match("(rename|copy) from ", line))
    for header in headers:
        sides = re.fullmatch(r'"?([^/ ]+)/.* "?([^/ ]+)/.*', header)
        if not sides or sides[1] == sides[2] or header.startswith(moved):
            return True
    return False


def _plain_diff_lacks_prefixes(lines: list[str]) -> bool:
    """The prefixes of `diff -r` are the names of the two folders that it compared."""
    names = [line[4:].partition("\t")[0].strip('"') for line in lines if line.startswith(("--- ", "+++ "))]
    tops = [name.partition("/")[0] if "/" in name else "" for name in names]
    prefixes = {"", "a", "b", "."}
    for old, new in zip(tops[::2], tops[1::2], strict=False):
        if old and new and old != new:
            prefixes |= {old, new}
    return not prefixes.issuperset(tops)


def commits_in(diff: bytes) -> list[bytes]:
    """The commits of a file that has several, as `git format-patch --stdout` writes it."""
    return [part for part in _COMMIT.split(diff) if _A_DIFF.search(part)] or [diff]


def has_usual_context(diff: bytes) -> bool:
    """Whether each change has as many lines round it as git writes by default, even at the edge of a file."""
    return all(hunk.context not in (1, 2) for hunk in _hunks(diff))


def adds_everywhere(diff: bytes) -> bool:
    """Whether each change adds a line. One that only deletes leaves nothing to recognise it by."""
    return all(hunk.adds for hunk in _hunks(diff))
