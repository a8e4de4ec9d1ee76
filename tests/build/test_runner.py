"""The real build runner, with a stand-in for buildx's process: for faults that are slow or hard to stage."""

from pathlib import Path

import pytest
import yaml

from nightly.build.model import BuildOrder
from nightly.build.runner import BuildRunner
from nightly.config.load import load
from nightly.config.lock import Lock
from nightly.engine import buildx
from nightly.plan.planner import Planner
from nightly.plan.tree import Snapshots
from nightly.records.record import Span
from nightly.records.store import Store
from nightly.support import process
from nightly.support.clock import now
from nightly.support.errors import NightlyError, TransientError
from nightly.support.state import State

BUILDER = buildx.Builder("default", "docker", "v0.13", ("linux/amd64",), exports_cache=True)
PUSH_FAILS = "#9 exporting to image\n#9 ERROR: failed to push: 503 Service Unavailable\n"
STEP_FAILS = '#7 [1/1] RUN get\n#7 1.0 Could not resolve host\n#7 ERROR: process "x" did not complete successfully: 1\n'


class OneBuild:
    """Runs one build. `outputs` are those of the tries that fail, and the try after them succeeds."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.outputs, self.commands = folder, [], []
        self.builder, self.pushed = BUILDER, False
        self.dockerfile, self.image, self.last_spans = "FROM scratch\n", {"context": "app"}, []
        self.store = Store.of_registry("nightly", "registry.invalid/ml")
        monkeypatch.setattr(process, "stream", self._stream)
        monkeypatch.setattr("nightly.build.runner.try_push", lambda *_: None)
        monkeypatch.setattr(buildx, "version", lambda: "v0.13")
        monkeypatch.setattr(buildx, "reach", lambda *_: [self.builder])
        monkeypatch.setattr(buildx, "is_dead", lambda _: False)
        monkeypatch.setattr("nightly.registry.repository.Repository.check_push_access", lambda _: None)
        monkeypatch.setattr(
            "nightly.registry.repository.Repository.digest", lambda *_: "sha256:1" if self.pushed else None
        )

    def _stream(self, command, sink, *_):
        self.commands.append(command)
        self.pushed = not self.outputs
        sink((self.outputs.pop(0) if self.outputs else "#1 DONE\n").encode())
        return 0 if self.pushed else 1

    def build(self, log=None, **settings):
        (self.folder / "app").mkdir()
        (self.folder / "app/Dockerfile").write_text(self.dockerfile)
        (self.folder / "nightly.yml").write_text(yaml.safe_dump({"images": {"app": self.image}, "build": settings}))
        project = load([self.folder / "nightly.yml"])
        (job,) = Planner(project, self.folder / "state").plan(Lock.at(now())).jobs.values()
        (scratch := self.folder / "scratch").mkdir()
        runner = BuildRunner(project.config, self.store, State(scratch), Snapshots(scratch), None)
        runner.prepare([job.build])
        log = log or self.folder / "log"
        return runner.build(BuildOrder(job.build, {}, "tag", "tag", log, print, print, last_spans=self.last_spans))


@pytest.fixture
def one(tmp_path, monkeypatch):
    return OneBuild(tmp_path, monkeypatch)


def test_a_finished_build_waits_five_minutes_for_the_registry(one, pauses):
    one.outputs = [PUSH_FAILS] * 100
    assert one.build().failure.cause == "network"
    assert 300 <= sum(pauses) < 330


def test_a_push_goes_through_after_two_minutes_of_503(one, pauses):
    one.outputs = [PUSH_FAILS] * 16
    assert one.build().digest
    assert sum(pauses) > 120


def test_steps_keep_the_time_of_the_try_that_ran_them(one, pauses):
    start = "#0 building with default\n#1 [internal] load .dockerignore\n#1 DONE 0.1s\n#5 [1/2] COPY a /\n#5 CACHED\n"
    make = "#6 [2/2] RUN --mount=type=cache,target=/c make\n"
    first = f"#2 [context base] pull\n#2 DONE 3.0s\n#2 DONE 40.5s\n{start}{make}#6 DONE 7200.2s\n{PUSH_FAILS}"
    one.outputs = [first, f"{start}{make}#6 CACHED\n{PUSH_FAILS}"]
    steps = one.build().steps
    assert [(step.name, step.seconds, step.cached) for step in steps[:-1]] == [
        ("[context base] pull", 40.5, False),
        ("[1/2] COPY a /", 0, True),
        ("[2/2] RUN make", 7200.2, False),
    ]
    assert steps[-1].name == "exporting to image"


def test_a_network_error_in_a_step_gets_only_the_quick_tries(one, pauses):
    one.outputs = [STEP_FAILS] * 100
    assert (one.build().failure.cause, len(one.commands)) == ("network", 5)


@pytest.mark.parametrize(("last_build", "wait"), [(5, 30), (720, 720), (10_000, 3600)])
def test_a_restore_waits_out_an_outage_rather_than_compile_for_longer(
    one, pauses, monkeypatch, caplog, last_build, wait
):
    def down(_):
        raise TransientError("503")

    monkeypatch.setattr("nightly.registry.repository.Repository.each_tag", down)
    monkeypatch.setattr("nightly.cache.transfer.Transfer.list_mount", lambda _: None)
    one.dockerfile = "FROM base\nRUN --mount=type=cache,id=objects,target=/cache make\n"
    one.image |= {"contexts": {"base": "app"}, "caches": ["objects"]}
    one.last_spans = [Span(lane="build:default", started=now(), seconds=last_build)]
    assert one.build().digest
    assert wait <= sum(pauses) < wait + 60  # the quick tries follow
    assert caplog.messages == ["could not restore the cache objects of app in default: 503"]


def test_a_full_disk_costs_the_log_and_not_the_build(one, caplog):
    assert one.build(log=Path("/dev/full")).digest
    assert "could not write the log /dev/full: [Errno 28]" in caplog.messages[0]


@pytest.mark.parametrize("settings", [{"provenance": True}, {"sbom": True}, {"compression": "zstd"}])
def test_what_the_classic_image_store_cannot_make_is_refused_before_building(one, settings):
    one.builder = buildx.Builder("default", "docker", "v0.13", (), exports_cache=False)
    with pytest.raises(NightlyError, match=f"build.{next(iter(settings))}.* classic image store"):
        one.build(**settings)
    assert one.commands == []
