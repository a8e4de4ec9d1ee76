import copy
import os
import subprocess
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config.lock import Hold, LockedPatch
from nightly.support.errors import UsageError
from tests.helpers.planning import planner

WORDS = st.text("abc-_ =,é", max_size=4)
NAMES = st.text("abc", min_size=1, max_size=3)
RECIPES = st.fixed_dictionaries(
    {
        "args": st.dictionaries(NAMES, WORDS, max_size=3),
        "labels": st.dictionaries(NAMES, WORDS, max_size=2),
        "files": st.dictionaries(NAMES, WORDS, max_size=3),
        "ref": NAMES,
        "base": NAMES,
        "platform": st.sampled_from(["linux/amd64", "linux/arm64"]),
    }
)

UP = {"up": {"git": "git://example.invalid/up"}}


def keys(recipe, cell="v", day=1, ignored="", backwards=False):
    """Of an image and of its child."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        extra = {".dockerignore": "*.tmp", "x.tmp": ignored, ".git/HEAD": ignored, ".state/log": ignored}
        for path, text in {**recipe["files"], **extra}.items():
            (folder / "app" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "app" / path).write_text(text)
            os.utime(folder / "app" / path, (day, day))
        (folder / "child").mkdir()
        (folder / "child/Dockerfile").write_text("FROM app\n")
        app = {
            "context": "app",
            "bases": {"base": f"example.invalid/base:{recipe['base']}"},
            "sources": "up",
            "args": dict(sorted(recipe["args"].items(), reverse=backwards)),
            "labels": recipe["labels"],
            "platforms": recipe["platform"],
            "tags": "${{ cell }}-${{ date }}",
        }
        config = {
            "sources": {"up": {"git": "git://example.invalid/up", "ref": recipe["ref"]}},
            "variants": {cell: {}},
            "images": {"app": app, "child": {"context": "child", "needs": "app"}},
            "build": {"jobs": day},
        }
        made = planner(folder, config)
        lock = made.project.stand_in_lock()
        lock.date, lock.time = f"2601{day:02}05", datetime(2026, 1, day, 5, tzinfo=UTC)
        return [job.build.key for job in made.plan(lock, stand_in=True).jobs.values()]


def test_only_the_labels_of_the_built_stages_are_left_to_the_dockerfile(job):
    oci = "org.opencontainers.image."
    text = f"FROM base AS a\nLABEL {oci}title old form\nFROM base AS b\nLABEL {oci}revision=1\nFROM a\n"
    labels = job(text, sources="up").build.labels
    assert f"{oci}title" not in labels and f"{oci}revision" in labels


def test_a_commit_in_a_build_argument_makes_the_source_an_input(job):
    top = {"vars": {"commit": "${{ sources.up.commit }}"}}
    build = job(top=top, args={"COMMIT": "${{ vars.commit }}"}).build
    commit = build.image.args["COMMIT"]
    assert (build.inputs.sources["up"].commit, build.labels["nightly.source.up.commit"]) == (commit, commit)
    assert build.key == job(args={"COMMIT": commit}).build.key


def test_patches_are_in_the_key_and_the_labels(tmp_path):
    config = {"sources": UP, "images": {"app": {"context": "app", "sources": "up"}}}
    made = planner(tmp_path, config, "FROM base\nCOPY --from=up / /")

    def build(*patches):
        lock = made.project.stand_in_lock()
        lock.sources["up"].patches = patches
        return next(iter(made.plan(lock, stand_in=True).jobs.values())).build

    patch = LockedPatch(kind="file", name="fix.patch", id="a" * 64, content="eA==")
    assert build(patch).key != build().key == build(patch.model_copy(update={"applied": False})).key
    assert build(patch).labels["nightly.source.up.patches"] == "fix.patch (aaaaaaaaaaaa)"
    assert build(patch).sources["up"].patches[0].diff == b"x"


def test_settings_that_cannot_change_an_image_or_a_verdict_change_no_key(job):
    text = "FROM base\nRUN --mount=type=cache,id=c,target=/c true"
    variants = {"variants": {"v": {"matrix": {"os": ["a"], "cuda": [1]}}}}
    before = job(text, variants, caches="c", checks={"x": {"run": "true", "caches": "k"}})
    top = variants | {"caches": {"c": {"key": "${{ matrix.os }}"}}, "build": {"compression": "zstd", "ssh": "default"}}
    after = job(text, top, caches="c", checks={"x": {"run": "true", "caches": "k", "retries": 2}})
    assert (before.build.key, before.checks[0].definition) == (after.build.key, after.checks[0].definition)
    assert (before.build.cache_keys, after.build.cache_keys) == ({"c": "v-a-1"}, {"c": "a"})
    assert after.cache_keys == {"c": "a", "k": "v-a-1"}


@pytest.mark.parametrize(
    ("script", "stays_remembered"),
    [
        ("false\necho done", False),
        ("false; echo done", False),
        ("false\ntrue; true", False),
        ("false; true", False),
        ("false 2>/dev/null; :\n", False),
        ("false;exit 0", False),
        ("eval 'false; true'", False),
        ('x=$(false)\necho "$x"', False),
        ("for n in 1 0; do test $n = 0; done", False),
        ("test -e /\n", True),
        ("false || true", True),
        ("false | tee /dev/null", False),
        ('x="$(false | cat)"', False),
    ],
)
def test_a_pass_from_before_sh_e_counts_only_for_a_single_command(job, script, stays_remembered):
    old_rule = ["sh", "-c", script]
    assert subprocess.run(old_rule, capture_output=True).returncode == 0
    checks = {"old": {"run": old_rule}, "new": {"run": script}, "filled": {"run": "${{ vars.script }}"}}
    old, new, filled = job(top={"vars": {"script": script}}, checks=checks).checks
    assert new.spec.command == filled.spec.command
    assert (subprocess.run(new.spec.command, capture_output=True).returncode == 0) == stays_remembered
    assert (old.definition == new.definition, filled.definition) == (stays_remembered, new.definition)


def test_a_hold_shows_on_the_jobs_that_use_it_and_is_no_collision_of_tags(tmp_path):
    (tmp_path / "child").mkdir()
    (tmp_path / "child/Dockerfile").write_text("FROM app\n")
    images = {
        "app": {"context": "app", "sources": "up", "moving-tags": "shared"},
        "child": {"context": "child", "needs": "app"},
        "other": {"context": "app"},
    }
    made = planner(tmp_path, {"sources": UP, "variants": {"a": {}, "b": {}}, "images": images})
    lock = made.project.stand_in_lock()
    hold = Hold(commit="b" * 40, head=lock.sources["up"].commit, since="26010105")
    older = lock.sources["up"].model_copy(update={"commit": hold.commit})
    lock = lock.with_cell("b", lock.model_copy(update={"sources": {"up": older}, "held": {"up": hold}}))
    jobs = made.plan(lock, stand_in=True).jobs
    assert {place: job.held for place, job in jobs.items() if job.held} == {
        ("b", "app"): {"up": hold},
        ("b", "child"): {"up": hold},
    }
    assert jobs["b", "child"].build.labels["nightly.held.up.since"] == "26010105"


def test_a_ref_is_filled_in_for_the_cells_that_use_its_source(tmp_path):
    pin = {"git": "git://example.invalid/pinned", "pinned-by": {"source": "up", "file": "pin"}}
    config = {
        "sources": {"up": UP["up"] | {"ref": "${{ matrix.release }}"}, "pinned": pin},
        "variants": {"a": {"matrix": {"release": ["v1", ""]}}, "without": {}},
        "images": {"app": {"context": "app", "variants": "a", "args": {"PIN": "${{ sources.pinned.commit }}"}}},
    }
    made = planner(tmp_path, config)
    by_cell = made.project.cell_sources(made.project.stand_in_lock())["up"]
    assert {cell: source.ref for cell, source in by_cell.items()} == {"a-v1": "v1", "a": ""}
    assert len({job.build.key for job in made.offline().jobs.values()}) == 2
    config["variants"]["a"]["matrix"]["release"] = ["--upload-pack=x"]
    with pytest.raises(UsageError, match=r"nightly.yml:4: .*not a branch, tag or commit"):
        planner(tmp_path, config)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(RECIPES, NAMES, st.integers(1, 28), WORDS)
def test_a_key_ignores_cell_date_path_order_and_ignored_files(recipe, cell, day, ignored):
    assert keys(recipe) == keys(recipe, cell, day, ignored, backwards=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(RECIPES, RECIPES, st.sampled_from(["args", "labels", "files", "ref", "base", "platform"]))
def test_any_one_input_changes_the_key_and_the_childs(recipe, other, part):
    changed = copy.deepcopy(recipe) | {part: other[part]}
    same = [a == b for a, b in zip(keys(recipe), keys(changed), strict=True)]
    assert same == [recipe == changed] * 2
