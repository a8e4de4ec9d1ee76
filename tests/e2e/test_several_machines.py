"""Forced builds, wrong clocks, hand rebuilds and a prune beside a night, on the real engine and registry."""

import json
import threading
from datetime import UTC, datetime, timedelta

from sandbox import httpd
from tests.lab import statuses


def test_what_a_forced_build_downloaded_stays_on_a_kept_builder(lab):
    package = ["1.0"]
    with httpd.serve(lambda request: httpd.Answer(200, body=package[0].encode())) as mirror:
        lab.config["build"]["network"] = "host"
        fetch = f"RUN wget -q -O /package http://{mirror}/"
        lab.write("app/Dockerfile", f"FROM base\n{fetch}\nCOPY --from=up version.txt /\n")
        lab.night()
        package[0] = "1.1"
        lab.night("--force")
        package[0] = "1.2"
        lab.up.commit({"version.txt": "2.0\n"})
        assert lab.read(lab.night()["images"][0]["reference"], "/package") == "1.1"


def test_failed_finishes_each_cell_with_its_own_nights_lock(lab):
    lab.cells(1, 2)
    lab.app["checks"] = {"works": {"run": "false"}}
    lab.night(code=1)
    lab.app["checks"]["works"]["run"] = "true"
    lab.up.commit({"version.txt": "2.0\n"})
    lab.run("build", "--date", lab.next_date(), "--cell", "v-1", "--ref", "up=main", "--publish")

    record = lab.json("build", "--failed")
    assert (record["lock"]["date"], statuses(record)) == ("26010105", {"v-2/app": "reused"})
    assert lab.read(f"{lab.registry}/app:v-2", "/version.txt") == "1.0"
    assert lab.json("build", "--failed")["images"] == []


def test_a_clock_that_is_ahead_gives_way_to_the_registrys(lab, proxy):
    proxy.clock_ahead = -30 * 86400
    done = lab.run("build", "--json")
    assert "ahead of the registry's" in done.stderr
    night = datetime.fromisoformat(json.loads(done.stdout)["lock"]["time"])
    assert abs(datetime.now(UTC) - timedelta(days=30) - night) < timedelta(minutes=10)
    lab.run("status", "--max-age", "0.001s", code=1)


def test_a_night_that_reuses_an_image_while_its_deletion_is_under_way_keeps_it(lab, proxy):
    lab.config["build"]["provenance"] = True  # so that the image is an index
    first = lab.up.git("rev-parse", "HEAD")
    digest = lab.night()["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    deleting, go_on = threading.Event(), threading.Event()

    def hold_the_deletion():
        if proxy.seen[-1].startswith("DELETE") and not deleting.is_set():
            deleting.set()
            go_on.wait(50)

    proxy.at_random = hold_the_deletion
    pruning = lab.start("prune", "--keep-last", 1, "--yes", "--state", "elsewhere")
    assert deleting.wait(90)
    lab.config["registry"] = f"{lab.box.registry}/{lab.name}"
    assert statuses(lab.night("--ref", f"up={first}", "--publish")) == {"v-1/app": "reused"}
    go_on.set()
    assert pruning.wait(90) == 0, pruning.stderr.read()
    assert lab.digest("app", "v-1") == lab.digest("app", "v-1-26010305") == digest
    assert lab.read(f"{lab.box.registry}/{lab.name}/app:v-1", "/version.txt") == "1.0"
