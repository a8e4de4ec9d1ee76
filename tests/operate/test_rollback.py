import contextlib

import pytest

from nightly.notify import webhooks
from nightly.operate.rollback import resume, roll_back
from nightly.report import page
from nightly.support.stop import Interrupted
from sandbox.fakes.memory.upstreams import commit_id
from tests.helpers.nights import interrupted_by, lock, made_of, night, public_tags, share_app
from tests.helpers.operating import grid, refused, rollback

MIRROR, PRODUCTION = "mirror.invalid/ml", "production.invalid/ml"


def resumed(project, cell="v-1"):
    return resume(project.planner, project.registry.store(), [cell])


def moving(project):
    return {
        f"{cell}/{image}": public_tags(project, image)[cell] for cell in ("v-1", "v-2") for image in ("app", "child")
    }


def digests(results, cell=""):
    return {name: result.digest for name, result in results.items() if name.startswith(cell)}


def test_a_named_night_withdraws_all_that_came_after_it(project):
    first, _, _ = (night(project, day) for day in (1, 2, 3))
    rollback(project, "v-*", "26010105")
    assert moving(project) == digests(first)
    assert night(project, 2)["v-2/app"].status == "paused"
    refused(project, "app in v-1 of night 26010205 was withdrawn", rollback, "v-1", "26010205")


def test_what_another_cell_built_on_a_withdrawn_image_goes_back_too(project):
    del project.config["images"]["app"]["args"]
    first, _ = night(project, 1), night(project, 2)
    assert len(rollback(project).moves) == 4
    assert moving(project) == digests(first)


def test_a_moving_tag_that_the_older_image_never_had_is_removed(project):
    project.config["images"]["app"]["moving-tags"].append("${{ cell }}-${{ sources.up.short }}")
    project.config["mirrors"] = [MIRROR]
    night(project, 1)
    (_, newer_only) = night(project, 2)["v-1/app"].moving_tags
    assert rollback(project).moves[0].removed == [newer_only]
    assert newer_only.rpartition(":")[2] not in public_tags(project, "app")
    assert project.registry.other(MIRROR).tags["app"] == public_tags(project, "app")


@pytest.mark.parametrize(
    "moment", ["PUT nightly-records pause-", "PUT nightly-records withdrawn-", "PUT child v-1", "-"]
)
def test_a_second_rollback_only_finishes_the_first(project, moment):
    first, second, third = (night(project, day) for day in (1, 2, 3))

    def network(*request):
        if " ".join(request).startswith(moment):
            raise Interrupted

    with contextlib.suppress(Interrupted):
        rollback(project, store=project.registry.store(network))
    assert [move.left.date for move in rollback(project).moves] == ["26010305"] * 2
    assert moving(project) == digests(second, "v-1") | digests(third, "v-2")
    rollback(project, "v-1", "26010105")
    assert moving(project) == digests(first, "v-1") | digests(third, "v-2")


def test_a_rollback_lasts_until_resume(project):
    first, _ = night(project, 1), night(project, 2)
    rollback(project)
    for day in (2, 3):  # a replay and a quiet night
        record = project.run(lock(project, day, version=2), cell="v-1")
        assert [(result.status, result.ended_well) for result in record.images] == [("paused", True)] * 2
        assert "nightly resume --cell v-1" in record.warnings[0]

    fourth = night(project, 4)
    project.prune(keep_last=1)
    assert (fourth["v-1/app"].paused, fourth["v-1/app"].moving_tags, fourth["v-2/app"].paused) == ("26010105", [], None)
    assert public_tags(project, "app")["v-1-26010405"] == fourth["v-1/app"].digest
    assert moving(project) == digests(first, "v-1") | digests(fourth, "v-2")
    refused(project, "`nightly resume` goes forward", rollback, "v-1", "26010405")
    refused(project, "no rollback has paused v-2", resumed, "v-2")

    for _ in range(2):
        assert [move.reached.date for move in resumed(project).moves] == ["26010405"] * 2
        assert moving(project) == digests(fourth)
    assert moving(project) != digests(night(project, 5)) == moving(project)


def test_the_webhooks_hear_once_of_a_rollback_and_of_its_end(project, monkeypatch):
    posted = []
    monkeypatch.setattr(webhooks, "_post", lambda hook, date, events: posted.extend(events) or True)
    project.config["notify"] = [{"url": "http://hook.invalid"}]
    night(project, 1), night(project, 2)
    for command in (rollback, rollback, resumed, resumed):
        webhooks.of_pauses(project.planner.project, project.registry.store(), command(project).pauses)
    assert [(event.kind, event.details["night"]) for event in posted] == [
        ("rolled-back", "26010105"),
        ("resumed", None),
    ]


def test_a_label_with_the_date_does_not_bring_the_withdrawn_commit_back(project):
    project.config["images"]["app"]["labels"] = {"night": "${{ date }}"}
    first, _ = night(project, 1), night(project, 2)
    rollback(project, "v-*")
    assert night(project, 3, version=2)["v-1/app"].status == "paused"
    assert moving(project) == digests(first)


def test_what_was_withdrawn_is_not_built_again_after_a_prune(project):
    _, second, _ = (night(project, day) for day in (1, 2, 3))
    night(project, 4, version=2)
    rollback(project, "v-*")
    resumed(project, "v-*")
    night(project, 5)
    project.prune(keep_last=1)
    assert second["v-1/app"].digest not in project.registry.labels["app"]
    built = len(project.engine.built)
    assert night(project, 6, version=2)["v-1/app"].status == "rejected"
    assert len(project.engine.built) == built
    assert night(project, 7, version=2, force=True)["v-1/app"].moving_tags


def test_a_rollback_takes_back_a_forced_build_with_its_layers(project):
    night(project, 1)
    kept = night(project, 2, version=1, force=True)
    night(project, 3, version=1, force=True)
    rollback(project, "v-*")
    assert digests(night(project, 4, version=1)) == digests(kept)
    busts = [project.engine.built[results["v-1/app"].digest].cache_bust for results in (kept, night(project, 5))]
    assert busts[0] == busts[1] != ""


@pytest.mark.parametrize(
    "moment", ["HEAD app v-1-26010305", "PUT app v-1-26010305", "PUT nightly-records good-v-1-app.*"]
)
def test_a_quiet_night_that_overlaps_a_rollback_does_not_undo_it(project, moment):
    first, _ = night(project, 1), night(project, 2)
    night(project, 3, version=2, store=interrupted_by(project, moment, lambda: rollback(project)), cell="v-1")
    assert moving(project)["v-1/app"] == first["v-1/app"].digest


def test_a_rollback_that_makes_no_sense_changes_nothing(project):
    refused(project, "never had a good image", rollback)
    night(project, 1)
    night(project, 2, version=1)
    refused(project, "no earlier good night", rollback)
    refused(project, "has the images of night 26010105 already", rollback, "v-1", "26010105")
    project.engine.passes = lambda order, check: False
    night(project, 3)
    project.engine.passes = lambda order, check: True
    night(project, 4)
    refused(project, "app in v-1 of night 26010305 was rejected", rollback, "v-1", "26010305")
    refused(project, "unknown night", rollback, "v-1", "26020105")
    refused(project, "unknown cell", rollback, "v-9")
    project.registry.store().images.delete("child", public_tags(project, "child")["v-1-26010105"])
    refused(project, "child in v-1 of night 26010205 has been pruned", rollback)


def test_a_child_is_withdrawn_with_its_parents_generation(project):
    night(project, 1)
    night(project, 2, force=True, image="app")
    night(project, 2)
    store = interrupted_by(project, "PUT .* pause-.*", lambda: night(project, 3, cell="v-1"))
    roll_back(project.planner, store, ["v-1"], "26010105")
    resume(project.planner, project.registry.store(), ["v-1"])
    assert made_of(project, "child") == (1, "", "")
    night(project, 4, cell="v-1")
    assert made_of(project, "child") == (4, "", "")


def test_a_held_child_that_a_rollback_leaves_keeps_no_generation_of_its_parent_alive(project):
    def passes(order, check):
        commit = project.engine.built[order.digest].build.inputs.sources["up"].commit
        return order.job.name == "app" or commit != commit_id("up", 2)

    share_app(project)
    project.config["recover"], project.engine.passes = {"hold": "7d"}, passes
    night(project, 1)
    night(project, 2, force=True, image="app")
    held = night(project, 2)["v-2/child"]
    roll_back(project.planner, project.registry.store(), ["v-1"], "26010105")
    assert held.held and public_tags(project, "child")["v-2"] == held.digest
    resume(project.planner, project.registry.store(), ["v-*"])
    night(project, 3)
    assert (made_of(project, "app", "v-2"), made_of(project, "child", "v-2")) == ((3, ""), (3, "", ""))


def test_what_is_built_on_an_untested_image_goes_back_with_it(project):
    project.config["lanes"] = {"gpu": {}}
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True, "lane": "gpu"}
    project.engine.can_run = lambda check: check.run != ("gpu",)
    first, _ = night(project, 1), night(project, 2)
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    night(project, 3, version=2)
    for image in ("app", "child"):
        assert public_tags(project, image)["v-1"] == first[f"v-1/{image}"].digest
    html = page.render(grid(project), "Nightly")
    assert "app:v-1-26010105" in html and "app:v-1-26010205" not in html


def test_an_old_image_that_stands_in_for_a_failed_one_brings_back_no_withdrawn_commit(project):
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True}
    first = night(project, 1)["v-1/app"]
    project.engine.can_run = lambda check: check.run != ("gpu",)
    night(project, 2), night(project, 3, version=1, force=True)
    roll_back(project.planner, project.registry.store(), ["v-1"], None)
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    night(project, 4, version=2)
    assert public_tags(project, "app")["v-1"] == first.digest
    assert night(project, 5, version=1)["v-1/app"].status == "paused"
