import pytest

from nightly.support.errors import UsageError
from tests.helpers.planning import planner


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
