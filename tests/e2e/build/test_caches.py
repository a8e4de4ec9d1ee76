"""Cache mounts travel between builders."""

import io
import json
import random
import re
import signal
import tarfile
import threading
import time
from pathlib import Path

import pytest

from nightly.plan.model import cell_key
from nightly.plan.recipe import native_platform
from nightly.records.documents import RegistryDocuments
from nightly.registry.repository import Repository
from nightly.support.text import slug
from sandbox.images import bases, busybox
from sandbox.services import registry
from sandbox.services.engine import Engine
from tests.helpers.lab import places, statuses, wait_until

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


def found(record, cell="v-1"):
    """What a step that ran `echo found: ...` printed."""
    return re.search(r"\d found: (.*)", log(places(record)[cell, "app"]))[1]


def counts(record):
    return [(image["cache"]["hits"], image["cache"]["misses"]) for image in record["images"]]


def drop_mounts(engine):
    """Does what BuildKit's garbage collection may do at any time."""
    engine.docker("buildx", "prune", "--force", "--filter=type=exec.cachemount")


def cache_blobs(lab):
    """The file of every blob that was ever uploaded to the lab's cache repository."""
    links = lab.box.folder.glob(f"registry/**/repositories/{lab.name}/nightly-cache/_layers/sha256/*")
    blobs = next(lab.box.folder.glob("registry/**/blobs/sha256"))
    return [blobs / link.name[:2] / link.name / "data" for link in links]


def stored_bytes(lab):
    return sum(blob.stat().st_size for blob in cache_blobs(lab))


def test_a_base_with_onbuild_steps_has_its_cache_too(lab, engine, tmp_path_factory):
    steps = "ONBUILD COPY settings /settings\nONBUILD ARG N\nONBUILD RUN test $N = 1"
    empty = tmp_path_factory.mktemp("empty")
    lab.app["bases"]["base"] = bases.extend(lab.box, f"{lab.name}/onbuild:1", lab.base, steps, empty)
    lab.write("app/settings", "mine")
    lab.up.commit({"build.sh": "touch first"})
    assert lab.night()["warnings"] == []
    drop_mounts(engine)
    lab.up.commit({"build.sh": "echo found: $(ls)"})
    assert found(lab.night()) == "first"


def test_ccache_hits_on_a_wiped_builder_and_after_a_failure(lab, engine):
    def night(*arguments, **options):
        (image,) = lab.night(*arguments, **options)["images"]
        return image["cache"]["hits"], image["cache"]["misses"], log(image)

    lab.app["bases"]["base"] = bases.plain(lab.box)
    compile_all = "for f in /src/*.cpp; do CCACHE_DIR=/cache ccache g++ -c $f -o /tmp/x.o || exit; done"
    sources = {f"{name}.cpp": f"int {name}() {{ return 1; }}" for name in "abc"}
    lab.up.commit({"build.sh": compile_all, **sources, "z.cpp": "int z() { return missing; }"})
    hits, misses, text = night(code=1)
    assert (hits, misses) == (0, 3)
    assert "/src/z.cpp:1:18: error:" in text

    engine.wipe()
    lab.up.commit({"z.cpp": "int z() { return 0; }"})
    hits, misses, text = night()
    assert (hits, misses) == (3, 1)
    assert "cache objects: restored" in text

    hits, misses, text = night("--force")
    assert (hits, misses) == (4, 0)
    assert "cache objects: the builder is warm" in text
    assert "cache objects: the builder is warm" in night("--force", "--state", "elsewhere")[2]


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
    assert len([tag for tag in lab.tags("nightly-cache") if tag.startswith("catalog-")]) == 2

    engine.wipe()
    for blob in cache_blobs(lab):
        if 15_000 < blob.stat().st_size < 30_000:
            blob.write_bytes(bytes(blob.stat().st_size))
    lab.up.commit({"next": "night"})
    third = lab.night("--cell", "v-1")
    assert "found: *\n" in log(third["images"][0])
    assert "share=1" in log(third["images"][0])
    assert "could not restore the cache objects" in third["warnings"][0]


def test_cells_with_one_key_compile_a_common_file_once_and_a_killed_compile_goes_on(lab, engine):
    lab.cells(1, 2, 3)
    lab.config["caches"] = {"objects": {"key": "all"}}
    lab.app["bases"]["base"] = bases.plain(lab.box)
    script = """export CCACHE_DIR=/cache; echo share=$(cat /share)
        for f in /src/*.cpp; do ccache g++ -c $f -o /tmp/x.o; done
        [ ! -e /src/slow ] || { echo halfway; sleep 600; }
        ccache g++ -DN=$N -c /src/own.cc -o /tmp/x.o"""
    sources = {f"{name}.cpp": f"int {name}() {{ return 1; }}" for name in "abcd"}
    lab.up.commit({"build.sh": script, "own.cc": "int own() { return N; }", **sources})
    first = lab.night("--jobs", 3)
    assert sorted(counts(first)) == [(0, 5), (4, 1), (4, 1)]
    assert [re.search(r"\d share=(.)", log(image))[1] for image in first["images"]] == ["1"] * 3
    assert len([tag for tag in lab.tags("nightly-cache") if not tag.startswith("layers-")]) == 1

    lab.up.commit({"slow": "", "e.cpp": "int e();", "f.cpp": "int f();"})
    running = lab.start("build", "--date", lab.next_date(), "--cell", "v-2")
    wait_until(lambda: any("halfway\n" in file.read_text() for file in lab.folder.glob(".nightly/logs/*/v-2/*.log")))
    running.send_signal(signal.SIGTERM)
    assert running.wait(30) == 128 + signal.SIGTERM

    drop_mounts(engine)
    lab.up.git("rm", "slow")
    lab.up.commit({"g.cpp": "int g();"})
    assert counts(lab.night("--cell", "v-3", "--state", "elsewhere")) == [(7, 1)]


def test_during_a_long_step_the_cache_is_saved_and_the_next_cell_waits(lab, engine, steps):
    lab.cells(1, 2)
    lab.config["caches"] = {"objects": {"key": "all"}}
    lab.up.commit({"build.sh": f"echo so-far > object; {steps.call('compile')}; sleep 600"})
    running = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: any(tag.startswith("catalog-") for tag in lab.tags("nightly-cache")))
    assert steps.ran == ["compile"]
    running.kill()
    engine.wipe()
    lab.up.commit({"build.sh": "echo found: $(cat object)"})
    assert found(lab.night("--cell", "v-1")) == "so-far"


def test_a_secret_with_the_caches_id_does_not_end_the_use_of_the_cache(lab, engine):
    secret = "RUN --mount=type=secret,id=objects echo --mount=type=cache,id=objects, \nRUN sleep 3\nRUN"
    lab.write("app/Dockerfile", CACHED.replace("RUN", secret))
    lab.up.commit({"build.sh": "touch late"})
    lab.night()
    drop_mounts(engine)
    lab.up.commit({"build.sh": "echo found: *"})
    assert found(lab.night()) == "late"


def test_a_wiped_builder_finds_folders_that_became_files_and_times_that_changed(lab, engine):
    lab.up.commit({"build.sh": "mkdir -p x/deep; touch x/deep/y z; echo same > 'a stamp'; touch -d @1000 'a stamp'"})
    lab.night()
    lab.up.commit({"build.sh": "rm -r x z; echo file > x; mkdir z; echo inner > z/y; touch -d @500 'a stamp'"})
    lab.night()
    drop_mounts(engine)
    lab.up.commit({"build.sh": "echo found: $(cat x z/y) $(stat -c %Y 'a stamp')"})
    record = lab.night()
    assert (found(record), record["warnings"]) == ("file inner 500", [])


def test_a_kept_builder_takes_what_another_has_changed_since(lab, engine):
    # With a second cache that they do not share, the cells have mounts of their own, as on two builders.
    lab.cells(1, 2)
    lab.app["caches"] = ["objects", "other"]
    lab.config["caches"] = {"objects": {"key": "all"}}
    lab.write("app/Dockerfile", CACHED.replace("RUN", "RUN --mount=type=cache,id=other,target=/other"))
    lab.up.commit({"build.sh": "mkdir x; touch x/y z; echo old > note; touch -d @1000 note"})
    lab.night("--cell", "v-1")
    lab.up.commit(
        {"build.sh": "rm -r x z; echo file > x; mkdir z; echo inner > z/y; echo new > note; touch -d @9 note"}
    )
    lab.night("--cell", "v-2")
    lab.up.commit({"build.sh": "echo found: $(cat x z/y note)"})
    record = lab.night("--cell", "v-1")
    assert (found(record), record["warnings"]) == ("file inner new", [])


def test_a_layer_that_the_registry_has_cut_short_heals_in_one_night(lab, engine):
    script = "echo found: *; [ -e object ] || { cp /src/random object; touch -d @1000 object; }"
    lab.up.commit({"build.sh": script, "random": random.randbytes(50_000).hex()})
    lab.night()
    for blob in cache_blobs(lab):
        if 40_000 < blob.stat().st_size < 110_000:
            blob.write_bytes(blob.read_bytes()[:20_000])
    for expected in ("*", "object"):
        engine.wipe()
        lab.up.commit({"night": expected})
        record = lab.night()
        assert found(record) == expected
    assert record["warnings"] == []


def test_the_next_cell_does_not_wait_for_a_slow_save(lab, proxy, steps):
    lab.cells(1, 2)
    lab.config["caches"] = {"objects": {"key": "all"}}
    lab.up.commit({"build.sh": f"touch $N; {steps.call('compile')}"})
    gate = steps.held["compile"] = threading.Event()
    proxy.fail("PUT .*/manifests/upload-", "stall")
    running = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: proxy.count("PUT .*/manifests/upload-"))
    gate.set()
    wait_until(lambda: len(steps.ran) == 2)
    running.kill()
    assert proxy.count("PUT .*/manifests/upload-") == 1


@pytest.mark.smoke
def test_only_the_change_travels_and_nothing_piles_up(lab, engine, proxy):
    def night(script):
        lab.up.commit({"build.sh": f"{script}; echo found: $(ls | wc -l) $(cat note)"})
        return found(lab.night())

    def builders_bytes():
        return sum(file.lstat().st_size for file in (engine.folder / "data/containerd").rglob("*") if file.is_file())

    def copied_contexts():
        return engine.docker("buildx", "du", "--verbose").count("local source for context")

    night("for n in $(seq 20); do head -c 1000000 /dev/urandom > $n; done; echo a > note")
    before, on_builder, contexts = stored_bytes(lab), builders_bytes(), copied_contexts()
    proxy.seen.clear()
    # As ccache does, it touches all that it uses. One file changes, but neither its size nor its time.
    change = "touch *; head -c 2000000 /dev/urandom > new; rm 1; echo b > note; touch -r 2 note"
    assert night(change) == "21 b"
    assert 2e6 < stored_bytes(lab) - before < 2.2e6
    assert builders_bytes() - on_builder < 4e6
    assert proxy.count("GET .*/nightly-cache/blobs/") <= 3  # image configurations

    drop_mounts(engine)
    assert night("true") == "21 b"
    assert copied_contexts() <= contexts + 3  # only builds that overlap need one each
    manifests = lab.box.folder.glob(f"registry/**/{lab.name}/nightly-cache/_manifests/revisions/sha256/*/link")
    assert len(list(manifests)) == len(lab.tags("nightly-cache")) == 2  # no overwritten one holds on to its layers


def test_a_dropped_mount_does_not_shrink_the_stored_cache(lab, engine, steps):
    lab.cells(1, 2)
    lab.config["caches"] = {"objects": {"key": "all"}}
    lab.up.commit({"build.sh": "echo $N > old"})
    lab.night("--cell", "v-1")

    # Each cell's mount is dropped between its two steps that use it.
    again = "RUN --mount=type=cache,id=objects,target=/cache touch /cache/late"
    lab.write("app/Dockerfile", f"{CACHED}RUN {steps.call('between-$N')}\n{again}\n")
    lab.up.commit({"build.sh": "echo found: $(cat old)"})
    gates = {name: steps.held.setdefault(name, threading.Event()) for name in ("between-1", "between-2")}
    running = lab.start("build", "--date", lab.next_date(), "--jobs", 1)
    for count in (1, 2):
        wait_until(lambda count=count: len(steps.ran) == count)
        drop_mounts(engine)
        gates[steps.ran[-1]].set()
    assert "BuildKit has dropped the mount" in running.communicate()[1]
    logs = [file.read_text() for file in lab.folder.glob(".nightly/logs/26010205/*/*.log")]
    assert ["found: 1\n" in text for text in logs] == [True, True]

    drop_mounts(engine)
    lab.write("app/Dockerfile", CACHED)
    lab.up.commit({"build.sh": "echo found: *"})
    assert found(lab.night("--cell", "v-1")) == "late old"


def test_a_mount_that_is_dropped_before_the_build_reaches_it_is_restored_again(lab, engine, steps):
    lab.up.commit({"build.sh": "touch old"})
    lab.night()
    lab.write("app/Dockerfile", CACHED.replace("ARG N", f"RUN {steps.call('early')}"))
    lab.up.commit({"build.sh": "ls; for i in $(seq 12); do test -e old || sleep 1; done; echo found: *"})
    gate = steps.held["early"] = threading.Event()
    running = lab.start("build", "--date", lab.next_date(), "--json")
    wait_until(lambda: steps.ran)
    drop_mounts(engine)
    gate.set()
    record = json.loads(running.communicate()[0])
    assert (found(record), record["warnings"]) == ("old", [])


def test_a_restore_that_fails_does_not_shrink_the_stored_cache(lab, engine, proxy):
    lab.up.commit({"build.sh": "touch old"})
    lab.night()
    drop_mounts(engine)
    lab.up.commit({"build.sh": "touch new"})
    rule = proxy.fail("GET .*/nightly-cache/(blobs|manifests/files)", 403)
    running = lab.start("build", "--date", lab.next_date(), "--state", "elsewhere")
    assert any("could not restore the cache objects" in line for line in running.stderr)
    rule.times = 0
    assert running.wait(60) == 0
    drop_mounts(engine)
    lab.up.commit({"build.sh": "echo found: *"})
    assert found(lab.night()) == "new old"


def test_an_outage_from_the_start_of_the_push_loses_nothing(lab, engine, proxy, steps):
    gate = steps.held["compiled"] = threading.Event()
    lab.up.commit({"build.sh": f"touch object; {steps.call('compiled')}"})
    running = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: steps.ran)
    outage = proxy.fail("/(app|nightly-cache)/", 503)
    gate.set()
    time.sleep(20)  # longer than BuildKit's own retries and five quick ones
    outage.times = 0
    assert "warning" not in running.communicate()[1]
    assert (running.returncode, steps.ran) == (0, ["compiled"])
    assert [tag.partition("-")[0] for tag in lab.tags("nightly-cache")] == ["catalog", "layers"]


def test_a_manifest_that_is_refused_for_a_moment_is_pushed_again(lab, proxy, steps):
    proxy.fail("PUT .*/app/manifests/nightly-key-", 400, times=2)
    proxy.fail("PUT .*/manifests/upload-", 400, times=1)
    lab.up.commit({"build.sh": f"touch object; {steps.call('compiled')}"})
    record = lab.night()
    assert (statuses(record), record["warnings"], steps.ran) == ({"v-1/app": "built"}, [], ["compiled"])


def base_without(lab, lacks):
    rootfs = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(busybox.rootfs())) as whole, tarfile.open(fileobj=rootfs, mode="w") as base:
        for member in whole:
            if member.name != lacks:
                base.addfile(member, whole.extractfile(member) if member.isfile() else None)
    return registry.push(lab.box.registry, f"{lab.name}/bare:1", rootfs.getvalue())


def test_a_base_that_cannot_copy_the_cache_is_refused_before_compiling(lab):
    lab.app["bases"]["base"] = base_without(lab, "bin/sh")
    lab.write(
        "app/Dockerfile", 'FROM base\nRUN --mount=type=cache,id=objects,target=/cache ["ash", "-c", "echo compiling"]\n'
    )
    (image,) = lab.night(code=1)["images"]
    assert re.search(
        "cannot copy the cache objects .* starts from base, .* take objects out of `caches`", image["reason"]
    )
    assert "compiling" not in log(image)


def test_links_owners_and_odd_names_travel_with_no_user_database(lab, engine):
    lab.app["bases"]["base"] = base_without(lab, "etc/passwd")
    mounts = "--mount=from=up,target=/src --mount=type=cache,id=objects,target=/cache,uid=7,sharing=locked"
    lab.write("app/Dockerfile", f'FROM base\nUSER 7:7\nWORKDIR /cache\nRUN {mounts} ["ash", "/src/build.sh"]\n')
    fill = r"mkdir -p d/empty; echo x > d/a; ln d/a b; ln -s d/a c; touch ./-T 'two  words' 'back\n' '*' .hidden"
    lab.up.commit({"build.sh": fill})
    assert lab.night()["warnings"] == []
    drop_mounts(engine)
    show = r"""cat c ./-T 'two  words' 'back\n' '*' .hidden && echo found: $(stat -c %u:%h . b d/empty c d)"""
    lab.up.commit({"build.sh": show})
    assert re.fullmatch(r"7:\d 7:2 7:\d \d:1 7:\d", found(lab.night()))


def test_a_scope_reads_the_nights_caches_and_an_archive_of_format_1_is_taken_over(lab, engine, tmp_path):
    (tmp_path / "old").touch()
    with tarfile.open(tmp_path / "archive", "w:gz") as archive:
        archive.add(tmp_path / "old", "cache/old")
    name = f"files-{slug('objects', 'app', native_platform())}.{cell_key('v-1')}.1798183641006"
    RegistryDocuments(Repository(f"{lab.registry}/nightly-cache")).put(name, b"{}", tmp_path / "archive")
    lab.up.commit({"build.sh": "echo found: *; touch night"})
    assert found(lab.night()) == "old"
    lab.run("prune", "--keep-last", 1, "--yes")
    real = {tag: lab.digest("nightly-cache", tag) for tag in lab.tags("nightly-cache")}
    assert name not in real

    lab.up.commit({"build.sh": "echo found: *; rm old; touch unreviewed"})
    assert found(lab.night("--scope", "pr-1")) == "night old"
    assert real == {tag: lab.digest("nightly-cache", tag) for tag in real}
    drop_mounts(engine)
    lab.up.commit({"build.sh": "echo found: *"})
    assert found(lab.night()) == "night old"
    assert found(lab.night("--scope", "pr-1", "--force")) == "night unreviewed"


def test_with_no_registry_caches_are_kept_in_the_state_folder(lab, engine):
    del lab.config["registry"]
    lab.up.commit({"build.sh": "touch old gone"})
    lab.night()
    lab.up.commit({"build.sh": "touch new; rm gone"})
    lab.night()
    drop_mounts(engine)
    lab.up.commit({"build.sh": "echo found: *"})
    assert found(lab.night()) == "new old"


def test_a_cache_of_more_layers_than_one_mount_takes_comes_back_whole(lab, engine):
    for night in range(4):
        drop_mounts(engine)
        fill = f"for n in $(seq 24); do dd if=/dev/zero of={night}-$n bs=1M count=4; done" if night < 3 else ""
        lab.up.commit({"build.sh": f"echo found: $(ls | wc -l)\n{fill}\n"})
        record = lab.night()
        assert (found(record), record["warnings"]) == (str(24 * night), [])
    assert int(re.search(r"restored .* in (\d+) layers", log(record["images"][0]))[1]) > 40


def test_new_layers_are_compressed_with_zstd_if_asked(lab):
    lab.config["build"]["compression"] = "zstd"
    (image,) = lab.night()["images"]
    layers = Repository(f"{lab.registry}/app").existing(image["digest"]).fields["layers"]
    assert [layer["mediaType"].rpartition("+")[2] for layer in layers] == ["gzip", "zstd"]
