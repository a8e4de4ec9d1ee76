import json

import pytest

from nightly.night.request import LockChoice
from nightly.night.workspace import Workspace
from nightly.support.errors import UsageError
from tests.helpers.nights import lock, night, public_tags

MIRROR = "mirror.invalid/ml"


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
