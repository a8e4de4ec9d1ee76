"""Made-up records, for tests of whatever reads them."""

import itertools
import random
from datetime import UTC, datetime, timedelta
from unittest import mock

from nightly.config.lock import Hold, Lock, LockedPatch, LockedSource
from nightly.records import kinds
from nightly.records.history import History
from nightly.records.queries import lane_times, latest_results, passes
from nightly.records.record import CacheCounts, CheckResult, Culprit, Failure, Metric, Record, Result, Span
from nightly.report.page import render
from nightly.report.status import of_history
from nightly.support import clock
from nightly.support.text import fingerprint

START = datetime(2026, 9, 1, 5, tzinfo=UTC)
CELLS = [
    f"{variant}-cuda{cuda}-ubuntu{release}"
    for cuda, variant, release in itertools.product(
        ["13.2.1", "12.9.1", "12.8.1", "12.6.3", "12.4.1"], ["base", "nccl"], ["24.04", "22.04"]
    )
]
COMPILE_ERROR = """[4127/7310] Building CUDA object kernels/attention.cu.o
kernels/attention.cu(212): error: identifier "block_reduce" is undefined
1 error detected in the compilation of "kernels/attention.cu".
ninja: build stopped: subcommand failed."""
HOLD = Hold(commit="1" * 40, head="2" * 40, since="26010205", reason="app failed: a.cpp:1:1: error")
CULPRIT = Culprit(
    kind="commit",
    message=f"the first bad commit is up {'3' * 40}",
    source="up",
    commit="3" * 40,
    subject="Add <a> bug",
    link=f"https://git.example/acme/up/commit/{'3' * 40}",
    revert=f'- revert: "{"3" * 40}"',
)


def source(seed, git="https://git.example/acme/torch", version=None):
    return LockedSource(git=git, commit=fingerprint([git, seed], 40), version=version)


def patched_source():
    return source(0).model_copy(update={"patches": (LockedPatch(kind="file", name="nvtx.patch", id="4" * 64),)})


def lock(day=0, **fields):
    return Lock.at(START + timedelta(days=day)).model_copy(update=fields)


def span(lane="builder", start=0, seconds=60, day=0):
    return Span(lane=lane, started=START + timedelta(days=day, seconds=start), seconds=seconds)


def result(cell="a", image="app", status="built", **fields):
    return Result(cell=cell, image=image, status=status, **fields)


def night(day, *results, sources=None, **fields):
    locked = lock(day, sources=sources or {})
    return Record(lock=locked, images=list(results), lanes=lane_times(results), **{"updated": locked.time, **fields})


def benchmark(value, regressed=False, name="matmul", **fields):
    metric = Metric(name="fp16", unit="ms", value=value, regressed=regressed)
    return CheckResult(name=name, status="regressed" if regressed else "passed", metrics=[metric], **fields)


def history(nights=90, cells=20):
    """Three images a cell. The last cell joins late, and the first one fails in the newest night."""
    rng = random.Random(1)
    records = []
    for day in range(nights):
        quiet = day % 9 == 4 and day != nights - 1
        results = []
        for index, cell in enumerate(CELLS[: cells - (day < nights // 2)]):
            fates = ["fine"] * 60 + ["failed", "rejected", "slow"]
            fate = "fine" if quiet else rng.choice(fates)
            if day == nights - 1:
                fate = {0: "failed", 2: "slow"}.get(index, "fine")
            results += _cell(rng, day, index, cell, fate, quiet)
        sources = {
            "torch": source(day - quiet, version="2.14.0a0"),
            "triton": source(day // 20, "https://git.example/acme/triton"),
        }
        records.append(night(day, *results, sources=sources))
    return records


def _cell(rng, day, index, cell, fate, quiet):
    builder, start = f"builder-{index % 2 + 1}", 900 + index // 4 * 2700
    seconds = rng.uniform(1500, 2000)

    def image(name, shared_by, ran, **fields):
        tag = f"registry.example/ml/{name}:{cell}-{lock(day).date}"
        fields = {"key": fingerprint([name, shared_by, day]), "tags": [tag], "size": 4_200_000_000, **fields}
        if quiet:
            return result(cell, name, "reused", **fields)
        return result(cell, name, spans=[ran], seconds=ran.seconds, **fields)

    triton = image("triton", index % 2, span(builder, 0, 880, day))
    misses = int(rng.uniform(200, 900) if day % 20 else 6000)
    cache = None if quiet else CacheCounts(hits=7310 - misses, misses=misses)
    torch = image("torch", cell, span(builder, start, seconds, day), cache=cache)
    extras = image("extras", cell, span(builder, start + seconds, 600, day))
    if fate == "failed":
        failure = Failure(cause="step", step="RUN python -m build --wheel", excerpt=COMPILE_ERROR)
        torch = torch.model_copy(update={"status": "failed", "reason": "exit code 1", "failure": failure, "tags": []})
    elif fate == "rejected":
        check = CheckResult(name="imports", status="failed", rejects=True, excerpt="ImportError: libcudnn")
        torch = torch.model_copy(update={"checks": [check], "status": "rejected", "tags": []})
    elif not quiet:
        check = CheckResult(name="imports", status="passed", span=span("cpu", start + seconds, 200, day))
        slow = fate == "slow"
        value = rng.gauss(4 + index / 10, 0.03) * (1.25 if slow else 1)
        ran = span("gpu", start + seconds + 200, 450, day)
        measured = benchmark(value, slow, span=ran, reason="fp16 is 25% slower" if slow else "")
        torch = torch.model_copy(update={"checks": [check], "benchmarks": [measured]})
    return [triton, torch, extras if torch.good else result(cell, "extras", "blocked", reason="needs torch")]


def page(nights, title="Nightly", withdrawn=(), jobs=()):
    """The report page of these nights, as seen right after the last."""
    marks = set(map(kinds.withdrawal, withdrawn))
    history = History({}, passes(nights), {}, marks, lambda digest: (), nights=nights)
    newest, cells = latest_results(nights), {}
    for job_id in {*newest, *jobs}:
        cells.setdefault(job_id.cell, []).append(job_id)
    with mock.patch.object(clock, "system_time", lambda: nights[-1].lock.time if nights else START):
        return render(of_history(history, cells, newest, None, lambda name: None), title)


ERROR = "op.cu(12): error: no such type"


def failed(cell, reason=ERROR, excerpt=ERROR, cause="step"):
    failure = Failure(cause=cause, step="[2/3] RUN make", excerpt=excerpt)
    return result(cell, status="failed", key=cell, reason=reason, failure=failure)
