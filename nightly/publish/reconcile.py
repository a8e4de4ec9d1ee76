"""Makes the registries agree with the history.

A registry has no locks, so a slow write can land after a newer one. But each command stores its document first, and
reads again after its own last write. So whichever ends last sees what both did, and mends it.
"""

from collections.abc import Collection, Iterable, Sequence

from nightly.config.model import Config
from nightly.publish.mirrors import Mirrors
from nightly.publish.tagging import Tagger
from nightly.records.history import MAIN, History, Rule, Tag, Want
from nightly.records.loading import load_history
from nightly.records.record import JobId, LastGood
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError

_ROUNDS = 5  # a correction is a write too, and has to be read again


class Reconciler:
    """Corrects the notes of the jobs' newest images, and every tag that is not as wanted."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self.tagger = Tagger(store, config)
        self.mirrors = Mirrors(store, config, self.tagger)
        self.removed: set[Tag] = set()

    def reconcile(
        self,
        cells: Collection[str],
        *,
        jobs: Collection[JobId] | None = None,
        dates: Collection[str] = (),
        claims: Sequence[LastGood] = (),
        promoted_to: Iterable[str] = (),
    ) -> History:
        """Corrects these cells, and gives the history that it went by. For the rest, see `load_history`.

        The caller has listed the records since its own last write, as it must to look for a prune's notice too.
        Promoted tags are corrected in the main registry and in those named. A night may have no login elsewhere.
        """
        for _ in range(_ROUNDS):
            history = load_history(self._store, jobs, dates=dates, claims=claims)
            tags = history.tags()
            corrections = []
            for registry in sorted({MAIN, *promoted_to}):
                for tag, want in tags[registry].items():
                    if want.cell in cells and want.rule is not Rule.NEVER:
                        corrections.append((registry, tag, want))
            noted = self._note(history, cells)
            moved = stop.in_parallel(lambda correction: self._correct(*correction), corrections)
            if not (noted or any(moved)):
                break
            self._store.records.refresh()
        self.mirrors.catch_up(tags[MAIN], cells)
        return history

    def _note(self, history: History, cells: Collection[str]) -> bool:
        """Stores the newest images that differ from their notes, and says whether there were any."""
        stale = [good for good in history.unnoted() if good.result.cell in cells]
        stop.in_parallel(self._store.records.save_last_good, stale)
        return bool(stale)

    def _correct(self, registry: str, tag: Tag, want: Want) -> bool:
        """Says whether the tag had to be written."""
        target = self.tagger.images(registry)
        with self.tagger.falling_short(f"could not correct {target.name(tag.image)}:{tag.name}"):
            if want.is_met_by(target.digest(*tag)):
                return False
            if want.promotion and not (want.digest and target.digest(tag.image, want.digest)):
                # Deployments use it, so it is not removed.
                raise NightlyError("its image was withdrawn or has failed, and none is left; `nightly promote` another")
            if want.promotion and not registry:
                self._store.records.add_retag(want.promotion)  # a prune under way has taken the old record for spent
            if want.digest:
                self.tagger.point(tag, want.digest, registry)
            else:
                target.untag(*tag)
                self.removed.add(tag)
            return True
        return False
