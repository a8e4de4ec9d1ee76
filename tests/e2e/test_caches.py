"""Cache mounts travel between builders."""

from pathlib import Path

import pytest

from sandbox import bases
from sandbox.engine import Engine
from tests.lab import places

CACHED = """\
FROM base
ARG N
RUN --mount=from=up,target=/src --mount=type=cache,id=objects,target=/cache \\
    --mount=type=secret,id=nightly-share cat /run/secrets/nightly-share > /share && cd /cache && . /src/build.sh
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """One of this module's own, since it gets wiped."""
    with Engine(tmp_path_factory.mktemp("engine")) as started:
        yield started


@pytest.fixture
def lab(lab, engine):
    lab.env["DOCKER_HOST"] = engine.host
    lab.write("app/Dockerfile", CACHED)
    lab.app["caches"] = ["objects"]
    return lab


def log(image):
    return Path(image["log"]).read_text()


def test_ccache_hits_on_a_wiped_builder_and_after_a_failure(lab, engine):
    def counts(*arguments, **options):
        (image,) = lab.night(*arguments, **options)["images"]
        return image["cache"]["hits"], image["cache"]["misses"], log(image)

    lab.app["bases"]["base"] = bases.plain(lab.box)
    compile_all = "for f in /src/*.cpp; do CCACHE_DIR=/cache ccache g++ -c $f -o /tmp/x.o || exit; done"
    sources = {f"{name}.cpp": f"int {name}() {{ return 1; }}" for name in "abc"}
    lab.up.commit({"build.sh": compile_all, **sources, "z.cpp": "int z() { return missing; }"})
    hits, misses, text = counts(code=1)
    assert (hits, misses) == (0, 3)
    assert "/src/z.cpp:1:18: error:" in text

    engine.wipe()
    lab.up.commit({"z.cpp": "int z() { return 0; }"})
    hits, misses, text = counts()
    assert (hits, misses) == (3, 1)
    assert "cache objects: restored" in text

    hits, misses, text = counts("--force")
    assert (hits, misses) == (4, 0)
    assert "cache objects: the builder is warm" in text
    assert "cache objects: the builder is warm" in counts("--force", "--state", "elsewhere")[2]


def test_cells_keep_apart_the_cap_drops_the_oldest_and_damage_only_costs_time(lab, engine):
    lab.cells(1, 2)
    lab.config["caches"] = {"objects": {"max-size": "25kB"}}
    fill = "for day in 1 2 3; do head -c 10000 /dev/urandom > $N-$day; touch -d 2020-01-0$day $N-$day; done"
    lab.up.commit({"build.sh": fill + "; echo share=$(cat /share)"})
    assert all("share=2" in log(image) for image in lab.night()["images"])

    engine.wipe()
    lab.up.commit({"build.sh": "echo found: *; echo share=$(cat /share)"})
    second = places(lab.night())
    assert "found: 1-2 1-3\n" in log(second["v-1", "app"])
    assert "found: 2-2 2-3\n" in log(second["v-2", "app"])
    assert len([tag for tag in lab.tags("nightly-cache") if tag.startswith("files-")]) == 2

    engine.wipe()
    links = lab.box.folder.glob(f"registry/**/repositories/{lab.name}/nightly-cache/_layers/sha256/*")
    for digest in (link.name for link in links):
        (blob,) = lab.box.folder.glob(f"registry/**/blobs/sha256/{digest[:2]}/{digest}/data")
        if 15_000 < blob.stat().st_size < 30_000:
            blob.write_bytes(bytes(blob.stat().st_size))
    lab.up.commit({"next": "night"})
    third = lab.night("--cell", "v-1")
    assert "found: *\n" in log(third["images"][0])
    assert "share=1" in log(third["images"][0])
    assert "could not restore the cache objects" in third["warnings"][0]
