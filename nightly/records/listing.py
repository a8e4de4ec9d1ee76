"""The names in a repository, kept small: a year of a large matrix that nobody prunes has hundreds of thousands."""

from collections import defaultdict
from collections.abc import Iterable

from nightly.records import kinds

_BUCKETS = 256
_OF_NIGHTS = (kinds.LOCK.prefix, kinds.RUN.prefix)
_ONLY_LOOKED_UP = (kinds.PASS.prefix, kinds.TESTS.prefix, kinds.LOG.prefix)


class NameHashes:
    """Tells whether it was given a name, from eight bytes for each. It cannot list them."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        """Takes one more."""
        code = hash(name)
        self._buckets[code % _BUCKETS].extend(code.to_bytes(8, "little", signed=True))

    def __contains__(self, name: str) -> bool:
        code = hash(name)
        return code.to_bytes(8, "little", signed=True) in self._buckets[code % _BUCKETS]


class Listing:
    """The documents of all scopes. Passes, test lists and logs can be asked for by name, but not listed."""

    def __init__(self, names: Iterable[str]) -> None:
        self.nights: dict[str, set[str]] = defaultdict(set)  # for each scope that has a document
        self._hashes = NameHashes()
        self._endings: dict[str, bytearray] = {}  # by the start that they share: a scope, a kind, and a run's night
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        """Takes a name, which it may have already."""
        start, ending = _split(name)
        if start not in self._endings:
            scope, kind, _ = kinds.parse(start)
            night = kinds.night_of(start) if kind and kind.prefix in _OF_NIGHTS else None
            self.nights[scope].update(filter(None, [night]))
            self._endings.setdefault(start, bytearray(b"\n"))
        if ending is None:
            self._hashes.add(name)
        else:
            self._endings[start].extend(f"{ending}\n".encode())

    def __contains__(self, name: str) -> bool:
        start, ending = _split(name)
        return name in self._hashes if ending is None else f"\n{ending}\n".encode() in self._endings.get(start, b"")

    def starting(self, text: str) -> list[str]:
        """The names that start with a scope, a kind and perhaps part of an id, in order."""
        names: set[str] = set()
        for start, endings in list(self._endings.items()):
            if start.startswith(text) or text.startswith(start):
                names.update(start + ending for ending in endings.decode().split("\n")[1:-1])
        return sorted(name for name in names if name.startswith(text))


def _split(name: str) -> tuple[str, str | None]:
    """What a name shares with others, and the rest of it if that is kept."""
    prefix, _, document_id = kinds.split_scope(name)[1].partition("-")
    if prefix in _OF_NIGHTS:
        document_id = document_id[8:]
    start = name.removesuffix(document_id)
    return start, None if prefix in _ONLY_LOOKED_UP else document_id
