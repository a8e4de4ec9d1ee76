"""What a released version stored must open in every later one. Add samples here; never change one."""

import json
import tarfile

import pytest

from nightly.cache.archives import best_archive
from nightly.cache.stored import CacheName, StoredCaches
from nightly.config.load import load
from nightly.config.lock import Lock
from nightly.engine.images import EngineImages
from nightly.plan.model import cell_key
from nightly.plan.planner import Planner
from nightly.records.loading import load_history
from nightly.records.store import Store
from nightly.support.errors import NightlyError
from nightly.support.state import State
from nightly.support.text import slug
from tests.helpers import ROOT

SAMPLE = ROOT / "tests/stored/format-1"


def test_a_night_of_format_1_is_read_whole_and_would_not_be_built_again(tmp_path):
    store = Store.of_machine("nightly", EngineImages(), State(SAMPLE / "state"))
    history = load_history(store)
    (night,) = history.nights
    (result,) = night.images
    assert (night.lock.sources["up"].version, result.status) == ("1.0", "built")
    assert result.tags == ["app:26122505", "app:latest"]
    assert result.benchmarks[0].metrics[0].value == 3
    assert history.current(result.job_id).result.digest == result.digest

    (job,) = Planner(load([SAMPLE / "nightly.yml"]), tmp_path).plan(night.lock).jobs.values()
    assert job.build.own_tag({}) == result.own_tag
    assert [store.records.remembered(result.digest, check.definition).name for check in job.checks] == ["runs", "speed"]

    name = CacheName(slug("objects", "app", "linux/amd64"), cell_key("default"))
    archive = best_archive(StoredCaches(store.cache_documents, "").tags_at_start, name)
    store.cache_documents.download(archive.name, tmp_path / "cache")
    with tarfile.open(tmp_path / "cache") as files:
        assert (archive.cache.key, files.extractfile("cache/version.txt").read()) == (cell_key("default"), b"1.0\n")


def test_a_newer_format_is_refused_and_an_unknown_field_is_not():
    lock = json.loads((SAMPLE / "state/nightly-records/lock-26122505.json").read_text())
    assert Lock.parse(json.dumps(lock | {"later": 1}), "it").date == "26122505"
    with pytest.raises(NightlyError, match="format 2; upgrade nightly"):
        Lock.parse(json.dumps(lock | {"format": 2}), "it")
