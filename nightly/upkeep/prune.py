"""Works out what may be deleted without touching another's tag or breaking a kept image."""

import functools
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nightly.config.model import Retention
from nightly.config.project import Project
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.model import cell_key
from nightly.store.caches import Archive
from nightly.store.record import now
from nightly.store.records import BISECT_SCOPE, pass_prefix, split_scope
from nightly.store.registry import placeholder
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import stop
from nightly.upkeep.retention import Retained, apply_retention

_OWN_TAG = re.compile(rf"{OWN_TAG_PREFIX}(?P<key>[0-9a-f]{{32}})(-[0-9a-f]{{12}})?(\.(?P<scope>[a-z0-9-]+))?(_.+)?")


@dataclass(frozen=True)
class Deletion:
    """One thing to delete, why, and how."""

    kind: str
    name: str
    why: str
    do: Callable[[], object]
    engine_copies: tuple[str, ...] = ()  # what builds and checks may have left of it in the local engine


class Pruner:
    """Lists what a project no longer keeps."""

    def __init__(self, project: Project, store: Store, state: State, keep: Retention) -> None:
        self._project, self._store, self._state = project, store, state
        self._names = store.records.documents.names()
        last_good = store.records.all_last_good()
        self._scopes: dict[str, Retained] = {}
        for scope in {"", *(split_scope(name)[0] for name in self._names)}:
            records = store.scoped(scope).records
            runs = [run for some in stop.in_parallel(records.runs, records.dates()) for run in some]
            self._scopes[scope] = apply_retention(runs, last_good, keep, now(), scope)
        self._kept = [result for retained in self._scopes.values() for result in retained.kept]
        self._kept_keys = {result.key for result in self._kept}
        self._gone_digests: set[str] = set()

    def deletions(self) -> list[Deletion]:
        """All that may go. Records come last: once a record is gone, nothing shows that a tag was nightly's."""
        images = {result.image for retained in self._scopes.values() for result, _ in retained.dropped}
        found = [
            deletion for image in sorted({*images, *self._project.config.images}) for deletion in self._of_image(image)
        ]
        return [*found, *self._of_caches(), *self._of_records(), *self._of_logs()]

    def _scope_is_over(self, scope: str) -> bool:
        return bool(scope) and not self._scopes.get(scope, Retained()).kept_dates

    def _doomed_tags(self, image: str, digests: dict[str, str]) -> dict[str, str]:
        kept_tags = {tag for result in self._kept for tag in result.tags}
        doomed: dict[str, str] = {}
        dropped_keys: set[str | None] = set()
        for scope, retained in self._scopes.items():
            for result, why in retained.dropped:
                if result.image == image:
                    dropped_keys.add(result.key)
                    for reference in set(result.tags) - kept_tags - set(() if scope else result.moving_tags):
                        tag = reference.rpartition(":")[2]
                        if digests.get(tag) in (result.digest, placeholder(tag).digest):  # or someone made it theirs
                            doomed[tag] = why
        for tag in digests:
            if (own := _OWN_TAG.fullmatch(tag)) and own["key"] not in self._kept_keys:
                if own["key"] in dropped_keys:
                    doomed[tag] = "no kept night has this key"
                elif own["scope"] == BISECT_SCOPE:
                    doomed[tag] = "left by bisect"
        return doomed

    def _of_image(self, image: str) -> Iterator[Deletion]:
        images = self._store.images
        tags = images.tags(image)
        looked_up = stop.in_parallel(functools.partial(images.digest, image), tags)
        digests = {tag: digest for tag, digest in zip(tags, looked_up, strict=True) if digest}
        if not (doomed := self._doomed_tags(image, digests)):
            return
        roots = {digest for tag, digest in digests.items() if tag not in doomed}
        protected = self._with_children(image, roots | {r.digest for r in self._kept if r.image == image and r.digest})
        tags_of: dict[str, list[str]] = defaultdict(list)
        for tag, why in sorted(doomed.items()):
            if digests[tag] in protected:
                yield Deletion("tag", f"{images.name(image)}:{tag}", why, functools.partial(images.untag, image, tag))
            else:
                tags_of[digests[tag]].append(tag)
        whole = self._with_children(image, tags_of) - protected
        self._gone_digests |= whole
        # An index goes before its children: some registries refuse to delete what an index names.
        for digest in sorted(whole, key=lambda digest: (not images.children(image, digest), tags_of[digest])):
            names = [f"{images.name(image)}:{tag}" for tag in tags_of[digest]]
            why = (
                doomed[min(tags_of[digest], key=lambda tag: bool(_OWN_TAG.match(tag)))] if names else "part of an index"
            )
            copies = (*names, images.reference(image, digest)) if self._store.registry else ()
            name = ", ".join(names) or images.reference(image, digest)
            yield Deletion("image", name, why, functools.partial(images.delete, image, digest), copies)

    def _with_children(self, image: str, digests: Iterable[str]) -> set[str]:
        found = set(digests)
        children = stop.in_parallel(functools.partial(self._store.images.children, image), found)
        below = {child for some in children for child in some}
        return found | (self._with_children(image, below) if below else set())

    def _of_caches(self) -> Iterator[Deletion]:
        documents = self._store.caches.documents
        in_use = {cell_key(cell.name) for cell in self._project.cells} | {key[:16] for key in self._kept_keys if key}
        names = documents.names()
        archives = sorted(filter(None, map(Archive.parse, names)))
        newest = {archive[:3]: archive for archive in archives}
        for name in names:
            scope, rest = split_scope(name)
            archive = Archive.parse(name)
            if not (archive or re.fullmatch(r"layers-.*\.[0-9a-f]{16}", rest)):
                continue
            if self._scope_is_over(scope):
                why = f"the scope {scope} is over"
            elif (archive.key if archive else rest.rpartition(".")[2]) not in in_use:
                why = "no cell or kept image uses it"
            elif archive and archive != newest[archive[:3]]:
                why = "a newer one replaces it"
            else:
                continue
            yield Deletion("cache", name, why, functools.partial(documents.delete, name))

    def _of_records(self) -> Iterator[Deletion]:
        gone_passes = tuple(map(pass_prefix, self._gone_digests))
        # A night's lock goes last, since its runs are found through it.
        for name in sorted(self._names, key=lambda name: split_scope(name)[1].startswith("lock-")):
            scope, rest = split_scope(name)
            night = re.fullmatch(r"(?:lock|run|log)-(\d{8})(?:-[0-9a-f-]+)?", rest)
            if self._scope_is_over(scope) and re.match(r"(lock|run|log|pass|good|trial)-", rest):
                why = f"the scope {scope} is over"
            elif night and night[1] not in self._scopes[scope].kept_dates and self._was_seen(scope, night[1]):
                why = f"nothing of night {night[1]} is kept"
            elif rest.startswith(gone_passes):
                why = "its image goes"
            else:
                continue
            yield Deletion("record", name, why, functools.partial(self._store.records.documents.delete, name))

    def _was_seen(self, scope: str, date: str) -> bool:
        """Whether the night is old enough that it cannot be starting right now."""
        return date < max(self._scopes[scope].kept_dates, default="")

    def _of_logs(self) -> Iterator[Deletion]:
        for folder in sorted(self._state.logs.glob("*/")):
            scope, date = split_scope(folder.name)
            kept = self._scopes.get(scope, Retained()).kept_dates
            if re.fullmatch(r"\d{8}", date) and date not in kept and (scope or self._was_seen(scope, date)):
                why = f"the scope {scope} is over" if self._scope_is_over(scope) else f"nothing of night {date} is kept"
                yield Deletion("logs", str(folder), why, functools.partial(shutil.rmtree, folder))
