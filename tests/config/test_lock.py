import json
from datetime import UTC, datetime

import pytest

from nightly.config.lock import CellInputs, Hold, Lock, LockedPatch, LockedSource
from nightly.support.errors import NightlyError

OLD, NEW = "sha256:" + "0" * 64, "sha256:" + "1" * 64
FILE = LockedPatch(kind="file", name="a.patch", id="f" * 64, content="6Q==")


def at(digit, **fields):
    return LockedSource(git="x", commit=digit * 40, **fields)


def lock(**fields):
    return Lock.at(datetime(2026, 1, 1, tzinfo=UTC)).model_copy(update=fields)


def stored(made):
    return Lock.parse(made.model_dump_json(), "the lock")


def test_a_lock_without_new_features_has_the_released_shape():
    written = json.loads(lock(sources={"up": at("a")}).model_dump_json())
    assert list(written) == ["format", "date", "time", "vars", "sources", "bases", "errors"]
    assert written["sources"] == {"up": {"git": "x", "commit": "a" * 40, "version": None}}
    assert at("a").content_id == "a" * 40


def test_patches_env_and_warnings_are_stored():
    made = lock(sources={"up": at("a", patches=(FILE,), keep_git=True, tag="v1")}, env={"A": ""}, warnings=["w"])
    assert stored(made) == made
    assert stored(made).sources["up"].patches[0].diff == b"\xe9"


def test_the_content_id_follows_what_a_build_gets():
    other, taken = FILE.model_copy(update={"id": "e" * 64}), FILE.model_copy(update={"applied": False})
    lists = [(), (FILE,), (other,), (FILE, other), (other, FILE)]
    assert len({at("a", patches=some, keep_git=keep).content_id for some in lists for keep in (False, True)}) == 10
    assert at("a", patches=(taken,)).content_id == "a" * 40
    assert at("a", patches=(FILE,)).without_patch_contents().content_id == at("a", patches=(FILE,)).content_id
    assert at("a", patches=(FILE, taken)).patch_label == "a.patch (ffffffffffff)"


def test_one_cell_takes_other_inputs_and_gives_them_up_again():
    night = lock(sources={"up": at("a"), "dep": at("d")}, bases={"base:1": NEW})
    held = lock(sources={"up": at("b"), "dep": at("d")}, bases={"base:1": OLD})
    held.held = {"up": Hold(commit="b" * 40, head="a" * 40, since="26010105")}
    both = stored(night.with_cell("one", held).with_cell("two", held))
    assert list(both.sources) == ["up", "dep", "up@bbbbbbb"]
    assert (both.for_cell("one"), both.for_cell("two"), both.for_cell("three")) == (held, held, night)
    assert both.with_cell("one", night).with_cell("two", night) == night


def test_one_commit_with_other_patches_is_another_entry():
    night = lock(sources={"up": at("a")})
    plain, patched = lock(sources={"up": at("b")}), lock(sources={"up": at("b", patches=(FILE,))})
    both = night.with_cell("one", plain).with_cell("two", patched)
    assert (both.for_cell("one"), both.for_cell("two")) == (plain, patched)


def test_an_error_stays_with_its_cell():
    good, failed = lock(sources={"up": at("a")}), lock(errors={"up": "cannot resolve up: conflict"})
    for night, own in ((good, failed), (failed, good)):
        both = stored(night.with_cell("one", own))
        assert (both.for_cell("one"), both.for_cell("two")) == (own, night)
        assert both.source_errors(["up"]) == ["cannot resolve up: conflict"]


def test_a_bases_error_is_no_sources_whatever_it_says():
    night = lock(errors={"base:1": "cannot resolve its host", "up@v1": "gone"})
    assert night.source_errors(["up"]) == ["gone"]
    assert not night.with_cell("one", night).cells


def test_a_cell_that_names_no_entry_is_damage():
    with pytest.raises(NightlyError, match=r"damaged.*takes up@gone"):
        stored(lock(cells={"one": CellInputs(sources={"up": "up@gone"})}))
