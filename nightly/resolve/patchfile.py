"""Reads as much of a patch file as it takes to see where `git apply` would not do what its author did."""

import re
from collections.abc import Iterator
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


def _read(text: str) -> Iterator[str | _Hunk]:
    """Yields the hunks, and the lines that lie outside them."""
    lines = iter(text.split("\n"))
    for line in lines:
        if not (header := _HUNK.match(line)):
            yield line
            continue
        old, new, context = int(header[2] or 1), int(header[4] or 1), 0
        while (old > 0 or new > 0) and (sign := next(lines, None)) is not None:
            old -= sign[:1] in ("", " ", "-")
            new -= sign[:1] in ("", " ", "+")
            context += sign[:1] in ("", " ")
        yield _Hunk(int(header[1]) + (header[2] == "0" and header[1] != "0"), context, int(header[4] or 1) > context)


def what_git_would_misread(text: str) -> str | None:
    """Says what would be dropped or would land elsewhere, and how to mend it."""
    parts = list(_read(text))
    lines = [part for part in parts if isinstance(part, str)]
    for pattern, problem in _IGNORED.items():
        if any(re.match(pattern, line) for line in lines):
            return problem
    if any(isinstance(part, _Hunk) and not part.context and part.first_line > 1 for part in parts):
        return f"has no lines of context, so nothing shows where it belongs; {_AS_GIT_DOES}"
    if _lacks_prefixes(lines):
        return f"has paths without the `a/` and `b/` before them; {_AS_GIT_DOES}, and without `diff.noprefix`"
    return None


def _lacks_prefixes(lines: list[str]) -> bool:
    """git drops each path's first folder, which is right only if the two sides differ in it."""
    if headers := [line.removeprefix("diff --git ") for line in lines if line.startswith("diff --git ")]:
        sides = (re.fullmatch(r'"?([^/ ]+)/.* "?([^/ ]+)/.*', header) for header in headers)
        moves = {line.split(" ", 2)[2] for line in lines if re.match("(rename|copy) from ", line)}
        return any(not found or found[1] == found[2] for found in sides) or any(
            header.startswith(f"{path} ") for header in headers for path in moves
        )
    names = [line[4:].partition("\t")[0].strip('"') for line in lines if line.startswith(("--- ", "+++ "))]
    tops = [name.partition("/")[0] if "/" in name else "" for name in names]
    pairs = list(zip(tops[::2], tops[1::2], strict=False))
    prefixes = {"a", "b", ".", *(top for pair in pairs if all(pair) and pair[0] != pair[1] for top in pair)}
    return any(top and top not in prefixes for top in tops)


def commits(diff: bytes) -> list[bytes]:
    """The commits of a file that has several, as `git format-patch --stdout` writes it."""
    return [part for part in _COMMIT.split(diff) if _A_DIFF.search(part)] or [diff]


def has_usual_context(diff: bytes) -> bool:
    """Whether each change has as many lines round it as git writes by default, even at the edge of a file."""
    return all(
        part.context >= 3 for part in _read(diff.decode(errors="replace")) if isinstance(part, _Hunk) and part.context
    )


def adds_everywhere(diff: bytes) -> bool:
    """Whether each change adds a line. One that only deletes leaves nothing to recognise it by."""
    return all(part.adds for part in _read(diff.decode(errors="replace")) if isinstance(part, _Hunk))
