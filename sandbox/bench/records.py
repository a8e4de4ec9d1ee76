"""The registry requests that reading a long history takes, when every cell's job has written its own record."""

from datetime import timedelta

from nightly.config.lock import Lock
from nightly.records import kinds
from nightly.records.record import LastGood, Record, Result
from nightly.records.store import Store
from nightly.registry.repository import OCI_CONFIG, OCI_MANIFEST, Manifest
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.text import fingerprint
from sandbox import Sandbox
from sandbox.bench import cli
from sandbox.bench.report import verdict
from sandbox.fakes.faults import FaultyRegistry
from sandbox.host.process import run

_FEW_NIGHTS, _LIMIT = 3, 500


def measure(box: Sandbox, scale: float, rounds: int) -> list[str]:
    """The counts do not vary, so one round is enough."""
    cells, nights = max(3, round(40 * scale)), max(_FEW_NIGHTS + 1, round(100 * scale))
    folder = box.folder / "records"
    (folder / "context").mkdir(parents=True)
    (folder / "context/Dockerfile").write_text("FROM scratch\n")
    store = Store.of_registry("nightly", f"{box.registry}/records")
    with FaultyRegistry(box.registry) as proxy:
        config = {
            "registry": f"{proxy.address}/records",
            "variants": {"v": {"matrix": {"n": [*range(cells)]}}},
            "images": {"app": {"context": "context", "tags": ["${{ cell }}-${{ date }}"]}},
        }

        def requests(verb: str, *options: str) -> int:
            proxy.seen.clear()
            run(*cli.command(verb, folder, config, *options), env=box.env)
            return len(proxy.seen)

        for night in range(nights):
            lock = Lock.at(now() - timedelta(days=nights - night))
            results = _write_night(store, lock, cells, f"{proxy.address}/records")
            if night + 1 in (_FEW_NIGHTS, nights):
                for result in results:
                    store.records.save_last_good(LastGood(date=lock.date, time=lock.time, result=result))
            if night + 1 == _FEW_NIGHTS:
                early = requests("status", "--nights", str(_FEW_NIGHTS)), requests("diff")
        late = requests("status", "--nights", str(_FEW_NIGHTS)), requests("diff")
        report, prune = (
            requests("report", "-o", str(folder / "report.html")),
            requests("prune", "--keep-last", str(nights - 1)),
        )
    return [
        f"registry requests, {cells} cells, {nights} nights",
        f"`status --nights {_FEW_NIGHTS}` {late[0]} and `diff` {late[1]} "
        f"(after {_FEW_NIGHTS} nights, {early[0]} and {early[1]}); "
        f"`report` {report}; `prune`'s listing {prune}",
        f"`status` and `diff` as after {_FEW_NIGHTS} nights: {verdict(late[0] <= early[0] and late[1] <= early[1])}<br>"
        f"the others under {_LIMIT}: {verdict(max(report, prune) < _LIMIT)}",
    ]


def _write_night(store: Store, lock: Lock, cells: int, registry: str) -> list[Result]:
    """Stores what a job for each cell leaves: an image with a dated tag, and a record. `verdict` then bundles them."""
    assert store.registry
    repository = store.registry.repository("app")
    blob = repository.put_blob(b"{}", OCI_CONFIG)

    def job(number: int) -> Result:
        cell, tag = f"v-{number}", f"v-{number}-{lock.date}"
        manifest = Manifest.of(OCI_MANIFEST, config=blob, layers=[blob], annotations={"tag": tag})
        repository.put_manifest(tag, manifest)
        result = Result(
            cell=cell,
            image="app",
            key=fingerprint(tag),
            status="built",
            digest=manifest.digest,
            tags=[f"{registry}/app:{tag}"],
            finished=lock.time,
        )
        store.records.add_run(Record(lock=lock, images=[result], updated=lock.time))
        return result

    store.records.write(kinds.LOCK, lock.date, lock)
    results = stop.in_parallel(job, range(cells), width=4)
    store.records.bundle(lock.date)
    return results
