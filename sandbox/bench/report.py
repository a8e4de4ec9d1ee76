"""Markdown."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"
