from datetime import timedelta

import pytest

from nightly.records import kinds
from nightly.records.record import Record
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from sandbox.fakes.memory.project import MemoryProject
from tests.helpers.nights import lock, night, public_tags

MIRROR = "mirror.invalid/ml"


def documents(project):
    return project.registry.documents["nightly-records"]


def test_another_project_in_the_same_namespace_is_warned_of_and_left_alone(project, tmp_path):
    other = MemoryProject(tmp_path / "other")
    other.registry, other.engine = project.registry, project.engine
    other.config["images"] = {"tool": other.config["images"]["app"]}
    for day in (1, 2):
        night(other, day)
    theirs, their_records = dict(project.registry.tags["tool"]), set(documents(project))
    (warning,) = project.run(lock(project, 3)).warnings
    assert "another project, which builds tool" in warning and "`name`" in warning
    night(project, 4)
    project.prune(keep_last=1)
    assert project.registry.tags["tool"] == theirs and their_records <= set(documents(project))
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010405", "v-2", "v-2-26010405"}


def test_an_image_that_left_the_configuration_is_still_ones_own(project):
    for day in (1, 2):
        night(project, day)
    del project.config["images"]["child"]
    assert project.run(lock(project, 3)).warnings == []
    project.prune(keep_last=1)
    assert set(public_tags(project, "child")) == {"v-1", "v-1-26010205", "v-2", "v-2-26010205"}


def test_a_retired_cell_goes_whole_once_its_days_are_over(project):
    night(project, 1)
    project.config["variants"]["v"]["matrix"]["n"] = [1, 3]
    project.prune(keep_last=1)
    project.prune(keep_last=1, retired_days=100_000)
    assert "v-2" in public_tags(project, "app")

    night(project, 2, cell="v-3")
    project.prune(keep_last=1, retired_days=90)
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010105", "v-3", "v-3-26010205"}
    assert len(project.registry.labels["app"]) == 2
    assert not [name for name in documents(project) if name.startswith("good-v-2")]


def test_a_run_that_only_added_a_warning_goes_with_its_night(project):
    for day in (1, 2):
        night(project, day)
    project.registry.store().records.add_run(Record(lock=lock(project, 1), warnings=["up is held"]))
    project.prune(keep_last=1)
    assert project.registry.store().records.dates() == ["26010205"]


def test_prune_keeps_what_a_kept_lock_names_as_a_base(project):
    first, second = night(project, 1), night(project, 2)
    third = lock(project, 3)
    third.bases = {"registry.invalid/ml/app:v-1-26010105": first["v-1/app"].digest}
    project.run(third)
    project.prune(keep_last=1)
    assert public_tags(project, "app")["v-1-26010105"] == first["v-1/app"].digest
    assert second["v-1/app"].digest not in project.registry.labels["app"]


def test_prune_keeps_what_in_use_prints_and_deletes_nothing_if_that_fails(project):
    first, second, _ = (night(project, day) for day in (1, 2, 3))
    before = public_tags(project, "app")
    with pytest.raises(NightlyError, match="nothing is deleted: no cluster"):
        project.prune(keep_last=1, in_use="(echo no cluster >&2; false) | sort")
    assert public_tags(project, "app") == before

    project.prune(keep_last=1, in_use=f"echo {MIRROR}/app:v-1-26010105 docker-pullable://{second['v-2/app'].reference}")
    assert before.keys() - public_tags(project, "app").keys() == {"v-2-26010105", "v-1-26010205"}
    project.prune(keep_last=1, in_use="true")
    assert first["v-1/app"].digest not in project.registry.labels["app"]


def test_the_layer_cache_of_a_forced_build_goes_with_the_last_image_that_came_of_it(project):
    build = project.planner.offline().jobs["v-1", "app"].build
    image, _, cell = build.cache_name("linux/amd64").rpartition(".")
    busts = [night(project, day, force=True)["v-1/app"].cache_bust for day in (1, 2)]
    tags = [kinds.LAYERS.name(f"{image}__{bust}.{cell}") for bust in busts]
    project.registry.documents["nightly-cache"] = dict.fromkeys(tags, b"{}")
    project.prune(keep_last=1)
    assert list(project.registry.documents["nightly-cache"]) == tags[1:]


def test_prune_keeps_the_parent_that_a_kept_image_was_built_on(project):
    first = night(project, 1)["v-1/app"]
    night(project, 8, version=1, image="app")
    project.prune(keep_last=1)
    assert project.registry.tags["app"][first.own_tag] == first.digest
    assert "v-1-26010105" not in public_tags(project, "app")


def test_prune_deletes_the_older_generations_of_a_key_and_in_the_end_their_failures(project):
    project.engine.passes = lambda order, check: project.engine.built[order.digest].cache_bust != "g26011505"
    for day in (1, 8, 15, 22, 29):
        night(project, day, version=1)
    project.prune(keep_last=1)
    assert [len(project.registry.labels[image]) for image in ("app", "child")] == [2, 2]
    assert any(name.startswith("fail-") for name in project.registry.documents["nightly-records"])
    project.prune(keep_last=1)
    assert not any(name.startswith("fail-") for name in project.registry.documents["nightly-records"])


def test_the_small_records_of_a_pruned_night_stay_for_the_page(project):
    for age in (100, 20, 10):
        project.run(project.lock(now() - timedelta(days=age), {"up": age}))
    project.prune(keep_last=1)
    assert len(project.history().nights) == 2 and len(project.registry.labels["app"]) == 2
    assert project.prune(keep_last=1).deletions == []
