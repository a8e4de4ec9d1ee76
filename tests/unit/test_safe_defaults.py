"""The side doors to a public tag: skipped checks, scopes, baselines, exports and prunes."""

import json

import pytest

from nightly.config.model import Check
from nightly.contents.layers import image_to_export, recorded_images
from nightly.night.request import LockChoice
from nightly.night.workspace import Workspace
from nightly.notify import webhooks
from nightly.records import kinds
from nightly.records.loading import require_image
from nightly.report import github, status
from nightly.support.errors import NightlyError, UsageError
from nightly.support.process import capture
from tests.nights import lock, night, public_tags, statuses

MIRROR = "mirror.invalid/ml"


@pytest.fixture
def skippable(project):
    """`app` has a check that may be skipped, and there is no GPU for it."""
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True}
    project.engine.can_run = lambda check: check.run != ("gpu",)


def test_a_failure_outlives_a_skip_until_the_check_passes(project, skippable):
    no_gpu = project.engine.can_run
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    assert night(project, 1)["v-1/app"].status == "rejected"

    project.engine.can_run = no_gpu
    project.config["images"]["app"]["checks"]["gpu"]["timeout"] = "1h"
    assert "it cannot run now: no GPU" in night(project, 2, version=1)["v-1/app"].reason
    assert public_tags(project, "app") == {}

    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: True
    night(project, 3, version=1)
    project.engine.can_run = no_gpu
    project.config["images"]["app"]["checks"]["gpu"]["timeout"] = "2h"
    assert night(project, 4, version=1)["v-1/app"].status == "reused"


@pytest.mark.parametrize("has_earlier", [True, False])
def test_an_untested_image_loses_its_moving_tags_when_it_fails_the_skipped_check(project, skippable, has_earlier):
    project.config["mirrors"] = [MIRROR]
    earlier = night(project, 1)["v-1/app"].digest if has_earlier else None
    untested = night(project, 2)["v-1/app"]
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    assert night(project, 3, version=2)["v-1/app"].status == "rejected"
    assert public_tags(project, "app").get("v-1") == project.registry.other(MIRROR).tags["app"].get("v-1") == earlier
    with pytest.raises(UsageError, match="was untested, and has failed gpu since"):
        require_image(project.registry.store(), project.history(), untested, "26010205")

    project.engine.passes = lambda order, check: True
    night(project, 4, version=2)
    assert public_tags(project, "app")["v-1"] == untested.digest


@pytest.mark.parametrize("is_one_left", [False, True])
def test_a_failed_image_loses_its_moving_tags_although_those_before_it_are_pruned(project, skippable, is_one_left):
    earlier = [night(project, day)["v-1/app"].digest for day in range(1, 9)]
    night(project, 9)
    for digest in earlier[is_one_left:]:  # their records stay, as when the nights are kept for another cell
        project.registry.store().images.delete("app", digest)
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    for day in (10, 11):
        assert night(project, day, version=9)["v-1/app"].status == "rejected"
        assert public_tags(project, "app").get("v-1") == (earlier[0] if is_one_left else None)


def test_a_failure_outlives_the_prune_of_its_image(project, skippable):
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    failed = night(project, 1)["v-1/app"].digest
    project.engine.passes = lambda order, check: True
    night(project, 2)
    project.prune(keep_last=1)
    assert failed not in project.registry.labels["app"]
    assert project.registry.store().records.failure(kinds.verdict_id(failed, "gpu", None, is_benchmark=False))


def test_an_allowed_skip_is_called_untested_everywhere(project, skippable, monkeypatch):
    posted = []
    monkeypatch.setattr(webhooks, "_post", lambda hook, date, events: posted.extend(events) or True)
    project.config["notify"] = [{"url": "http://hook.invalid"}]
    for day in (1, 2):
        record = project.run(lock(project, day), cell="v-1")
        webhooks.notify(project.planner.project, project.registry.store(), record)
    assert [(event.kind, event.details) for event in posted] == [("untested", {"untested": ["gpu of app"]})]
    assert "⚠️ built, untested" in "".join(github.record_markdown(record))
    grid = status.grid(project.registry.store(), project.planner.project, ["v-1"], 1, None)
    assert grid.rows[0].shown == {"26010205": "untested"}
    assert status.as_json(grid, [])["cells"][0]["last_good"][0]["untested"] == ["gpu"]


@pytest.mark.parametrize(("script", "code"), [("true | true", 126), ("echo 'a|b' # c|d", 0), ("false || true", 0)])
def test_a_pipeline_is_refused_where_no_shell_has_pipefail(tmp_path, script, code):
    (tmp_path / "sh").write_text('#!/bin/sh\n[ "$1" = -o ] && exit 2\nexec /bin/sh "$@"\n')
    (tmp_path / "sh").chmod(0o755)
    ended, said = capture(Check(run=script).command, 30, {"PATH": str(tmp_path)})
    assert (ended, "has pipefail" in said) == (code, bool(code))


def test_a_scope_cannot_spell_a_real_tag(project):
    project.config["variants"]["v"] = {"matrix": {"n": ["x", "try-x"]}, "cell": "${{ matrix.n }}"}
    with pytest.raises(UsageError, match="the scope try would take the real tag app:try-x"):
        night(project, 1, store=project.registry.store(scope="try"), cell="x")
    assert not project.engine.built


def test_a_scopes_tags_that_outlive_its_records_reach_no_mirror(project):
    night(project, 1, store=project.registry.store(scope="try"))
    project.registry.documents["nightly-records"].clear()
    project.config["mirrors"] = [MIRROR]
    night(project, 2)
    assert sorted(project.registry.other(MIRROR).tags["app"]) == ["v-1", "v-1-26010205", "v-2", "v-2-26010205"]


def test_a_lock_that_was_made_with_ref_is_a_trial(project):
    first, trial = night(project, 1), lock(project, 2)
    trial.scope = LockChoice(refs=["up=refs/pull/7/head"]).trial
    (result,) = project.run(trial, cell="v-1", image="app").images
    assert public_tags(project, "app")[f"{trial.scope}-v-1"] == result.digest
    assert public_tags(project, "app")["v-1"] == first["v-1/app"].digest
    assert project.history().current(result.job_id).date == "26010105"
    assert LockChoice(refs=["up=v1"], publish=True).trial == ""


@pytest.mark.parametrize(
    ("event", "ref", "publish", "scope"),
    [
        ("workflow_dispatch", "refs/heads/main", False, ""),
        ("workflow_dispatch", "refs/heads/try", False, "b-try-"),
        ("push", "refs/heads/Feature/a_very/long-name", False, "b-feature-a-"),
        ("workflow_dispatch", "refs/tags/main", False, "b-tags-main-"),
        ("push", "refs/heads/try", True, ""),
        ("schedule", "refs/heads/trunk", False, ""),
    ],
)
def test_a_github_run_from_another_branch_has_a_scope(project, tmp_path, monkeypatch, event, ref, publish, scope):
    (tmp_path / "event.json").write_text(json.dumps({"repository": {"default_branch": "main"}}))
    for name, value in {"EVENT_NAME": event, "REF": ref, "EVENT_PATH": str(tmp_path / "event.json")}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    space = Workspace(None, tmp_path, registry="registry.invalid/ml")
    space.take_scope_of(LockChoice(publish=publish))
    assert space.store.scope[:-6] == scope
    if scope:
        with pytest.raises(UsageError, match="may not change the real tags"):
            space.real_store()


def test_an_image_without_checks_is_exported_from_the_last_night_that_proved_it(project):
    del project.config["images"]["app"]["checks"]
    first = night(project, 1)
    project.engine.passes = lambda order, check: False
    assert statuses(night(project, 2, cell="v-1")) == {"v-1/app": "built", "v-1/child": "rejected"}
    records = project.registry.store().records
    images = recorded_images(records, project.history(), "v-1", None, "app")
    assert image_to_export(images, records, project.history(), None).digest == first["v-1/app"].digest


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
