"""What the planner makes of a Dockerfile, its contexts, its checks and its caches."""

import os
import subprocess

import pytest

from nightly.config.lock import Hold, LockedPatch
from nightly.plan import recipe
from nightly.plan.dockerfile import analyse
from nightly.plan.tree import Tree
from nightly.support.errors import UsageError
from tests.unit.test_keys import planner

UP = {"up": {"git": "git://example.invalid/up"}}


@pytest.fixture(autouse=True)
def _an_engine_without_images(monkeypatch):
    monkeypatch.setattr(recipe, "_in_engine", lambda _: False)


@pytest.fixture
def job(tmp_path):
    def of(dockerfile="FROM base\n", top=None, **image):
        config = {"sources": UP, "images": {"app": {"context": "app", **image}}, **(top or {})}
        return next(iter(planner(tmp_path, config, dockerfile).offline().jobs.values()))

    return of


@pytest.mark.parametrize(
    ("text", "outside"),
    [
        ("FROM a\nRUN cat > f << 'EOF'\nfrom x import y\nEOF\nCOPY --from=b / /\n", ["a", "b"]),
        ('FROM a\nRUN cat <<\\EOF 3<<- "A B"\nFROM x\nEOF\nFROM y\n\tA B\nCOPY --from=b / /\n', ["a", "b"]),
        ("FROM a\nRUN echo $(( 1 << 2 )) && cat <<<text\nCOPY --from=b / /\n", ["a", "b"]),
        ("FROM tools-$BUILDARCH\nCOPY --from=b / /\n", ["tools-amd64", "b"]),
        ("FROM a:${TARGETARCH}${TARGETVARIANT}", ["a:arm64"]),
        ("ARG A='$B'\nARG C=\"x y\"\nFROM a:${A#?}-${C#x?}", ["a:B-y"]),
        ("FROM a AS one\nONBUILD COPY --from=b / /\nFROM one\n", ["a", "b"]),
        ("FROM a\nRUN --mount=FROM=b,target=/b echo \fFROM x\n", ["a", "b"]),
        ("FROM docker.io/library/context:latest\nCOPY --from=docker.io/team/tool:1 / /", ["context", "team/tool:1"]),
    ],
)
def test_a_dockerfile_is_read_as_buildkit_reads_it(text, outside):
    found = analyse(text, {}, None, ["context", "team/tool:1"], "linux/arm64/v8", "linux/amd64")
    assert list(found.outside) == outside


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("FROM a AS parent\nARG ID=inherited\nFROM parent\n", "inherited"),
        ("FROM a AS parent\nENV ID=from-env\nFROM parent\n", "from-env"),
        ("ARG ID=top\nFROM a\nARG ID\n", "top"),
        ("ARG ID=not-declared-in-the-stage\nFROM a\n", "none"),
        ("FROM a AS sibling\nARG ID=other\nFROM a\n", "none"),
    ],
)
def test_a_stage_sees_its_own_and_its_parents_variables(text, name):
    text += "RUN --mount=type=cache,id=${ID:-none},target=/c true"
    assert list(analyse(text, {}, None, [], "linux/amd64").mounts) == [name]


@pytest.mark.parametrize(
    ("written", "built"),
    [
        ("FROM t AS t\nRUN a\nFROM t", "FROM t AS t-stage\nRUN a\nFROM t-stage"),
        ("ARG B=t:latest\nFROM $B AS T\nRUN a", "ARG B=t:latest\nFROM $B AS t-stage\nRUN a"),
        (
            "FROM t AS a\nFROM b AS t\nFROM a\nCOPY --from=t \\\n <<E /\nt\nE",
            "FROM t AS a\nFROM b AS t-stage\nFROM a\n\nCOPY --from=t-stage  <<E /\nt\nE",
        ),
        ("FROM t AS t\nFROM t\nRUN a", None),
        ("FROM t:1 AS t\nRUN a", None),
        ("FROM scratch AS up\nRUN a\nFROM t\nCOPY --from=up / /", None),
    ],
)
def test_only_a_stage_that_a_base_would_replace_is_renamed(job, written, built):
    assert job(written, sources="up").build.dockerfile.decode() == (built or written)


def test_a_cache_mount_without_an_id_takes_its_folders_name(job):
    steps = "FROM base\nRUN --mount=type=cache,target=/root/.ccache,sharing=locked a\n"
    steps += "RUN --mount=type=cache,target=/ccache --mount=type=cache,target=/pip b\n"
    build = job(steps, caches="ccache").build
    assert build.dockerfile.decode().count(",id=ccache ") == 2
    [mounts] = build.mounts.values()
    assert (list(mounts), mounts["ccache"].steps, mounts["ccache"].exclusive) == (["ccache"], 2, True)


@pytest.mark.parametrize(
    ("dockerfile", "settings", "words"),
    [
        ("FROM base\nCOPY --from=common / /", {}, "add `contexts: {common: PATH}`"),
        ("FROM base AS build\nFROM base\nRUN --mount=from=biuld a", {}, "did you mean 'build'"),
        ("FROM base", {"contexts": {"c": "gone"}}, "cannot read"),
        ("FROM base", {"contexts": {"c": "docker-image://a"}}, "use `bases` for an image"),
        ("FROM base", {"contexts": {"up": "app"}, "sources": "up"}, "appears twice"),
        ("FROM alpine:3.21", {"bases": {"alpine:3.20": "mirror.invalid/alpine:3.20"}}, "it names alpine:3.21"),
    ],
)
def test_advice_comes_before_any_look_up(job, dockerfile, settings, words):
    with pytest.raises(UsageError) as caught:
        job(dockerfile, **settings)
    assert words in str(caught.value)


@pytest.mark.parametrize("name", ["busybox", "common:latest", "team/common", "base"])
def test_a_plausible_image_is_still_a_base(job, name):
    assert name in job(f"FROM base\nCOPY --from={name} / /").build.bases


def test_a_redirect_applies_to_the_cells_that_name_its_image(job):
    redirects = {"cuda:1": "mirror.invalid/cuda:1", "cuda:2": "mirror.invalid/cuda:2"}
    top = {"variants": {"v": {"matrix": {"n": [1, 2]}}}}
    build = job("ARG N\nFROM cuda:$N", top, args={"N": "${{ matrix.n }}"}, bases=redirects).build
    assert build.bases == {"cuda:1": "mirror.invalid/cuda:1"}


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


@pytest.mark.parametrize(("folder", "file"), [(0o775, 0o664), (0o777, 0o666), (0o2775, 0o664)])
def test_modes_that_a_whole_checkout_has_from_its_machine_change_no_key(tmp_path, folder, file):
    def scan(folder_mode, file_mode):
        for path, mode in ((tmp_path, folder_mode), (tmp_path / "d", folder_mode), (tmp_path / "d/f", file_mode)):
            path.chmod(mode)
        return Tree.scan(tmp_path, tmp_path / "none", tmp_path / "state").hash

    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").touch()
    assert scan(folder, file) == scan(0o755, 0o644)


def test_a_copy_keeps_the_files_times(tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/configure").touch()
    os.utime(tmp_path / "context/configure", (5, 5))
    copy = Tree.scan(tmp_path / "context", tmp_path / "none", tmp_path / "state").copy_to(tmp_path / "copy")
    assert (copy / "configure").stat().st_mtime == 5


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
