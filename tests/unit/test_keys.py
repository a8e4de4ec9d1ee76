"""Keys, and what the planner reads from files."""

import copy
import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config.load import load
from nightly.plan.dockerfile import analyse
from nightly.plan.planner import Planner
from nightly.plan.tree import Tree
from nightly.support.errors import NightlyError, UsageError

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


def planner(folder, config, dockerfile="FROM base\n"):
    (folder / "app").mkdir(exist_ok=True)
    (folder / "app/Dockerfile").write_text(dockerfile)
    (folder / "nightly.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    return Planner(load([folder / "nightly.yml"]), folder / "app/.state")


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


def test_modes_and_links_count_but_the_umask_does_not(tmp_path):
    def scan():
        return Tree.scan(tmp_path, tmp_path / ".dockerignore", tmp_path / ".state").hash

    (tmp_path / "a").touch(0o644)
    plain = scan()
    (tmp_path / "a").chmod(0o664)
    assert scan() == plain
    (tmp_path / "a").chmod(0o755)
    executable = scan()
    (tmp_path / "link").symlink_to("a")
    assert len({plain, executable, scan()}) == 3


def test_a_file_that_changes_after_it_was_hashed_is_not_built(tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/a").write_text("1")
    tree = Tree.scan(tmp_path / "context", tmp_path / "none", tmp_path / "state")
    (tmp_path / "context/a").write_text("2")
    with pytest.raises(NightlyError, match="changed while"):
        tree.copy_to(tmp_path / "copy")


@pytest.mark.parametrize(
    ("text", "outside"),
    [
        ("FROM a AS one\nFROM b AS unused\nFROM c\nCOPY --from=one / /\n", ["c", "a"]),
        ("FROM a\nfrom scratch\ncopy --from=0 / /\nCOPY --link --from=d:1 / /\n", ["a", "d:1"]),
        ("ARG V=1\nARG I=x:$V\nFROM --platform=$BUILDPLATFORM ${I}-${NO:-d}${V:+s}\n", ["x:1-ds"]),
        ("ARG GIVEN=no\nFROM x:${GIVEN%.*}-${GIVEN##*.}-${GIVEN//./_}-$TARGETARCH\n", ["x:1.2-3-1_2_3-arm64"]),
        ("FROM a\nRUN --mount=type=bind,\\\n# note\nfrom=e --mount=from=f,target=/f true --from=no\n", ["a", "e", "f"]),
        ("FROM a\nRUN <<EOF cat\nFROM no\nEOF\nCOPY <<-'X' /x\n\tFROM no\n\tX\nCOPY --from=b / /\n", ["a", "b"]),
        ('FROM a\nRUN echo "a <<b" $((1<<2))\nCOPY --from=b / /\n', ["a", "b"]),
        ("# escape=`\nFROM `\n  a\r\n", ["a"]),
        ("FROM replaced AS context\nCOPY --from=b / /\nFROM context\n", ["context", "b"]),
        ("FROM a AS Upper\nFROM upper\nCOPY --from=context:latest / /\n", ["a", "context"]),
    ],
)
def test_what_a_dockerfile_takes_from_outside(text, outside):
    assert list(analyse(text, {"GIVEN": "1.2.3"}, None, ["context"], "linux/arm64").outside) == outside


@pytest.mark.parametrize(
    ("settings_", "dockerfile", "message"),
    [
        ({"target": "buld"}, "FROM a AS build", "did you mean 'build'"),
        ({"caches": "ccache"}, "FROM a", "has no RUN --mount=type=cache,id=ccache"),
        ({}, "FROM a\nRUN --mount=from=up true", "list it under `sources`"),
        ({}, "ARG BASE\nFROM $BASE", "give its ARG a value"),
        ({"context": "gone"}, "FROM a", "cannot read .*gone"),
        ({"platforms": "amd64"}, "FROM a", "not a platform"),
    ],
)
def test_mistakes_in_files_are_found_offline(tmp_path, settings_, dockerfile, message):
    config = {"sources": {"up": {"git": "git://example.invalid/up"}}, "images": {"app": {"context": "app"} | settings_}}
    with pytest.raises(UsageError, match=rf"nightly.yml:\d+: .*{message}"):
        planner(tmp_path, config, dockerfile).offline()
