"""Nights with random registry faults and kills, each resumed to the end and then audited past nightly.

Every second project runs its nights two at a time, beside a prune.

python -m sandbox.stress.chaos [--nights N] [--seed S]
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sandbox import Sandbox
from sandbox.fakes import steps
from sandbox.fakes.faults import Fault, FaultyRegistry
from sandbox.stress.chaos_overlap import Overlap, SlowRegistry
from sandbox.stress.chaos_project import Broken, Project

FAULTS: tuple[Fault, ...] = (429, 500, 502, 503, "reset", "lost")
MOST_RUNS = 12


class Chaos:
    """The nights of one project. The seed fixes the choices, though not where in a run they strike."""

    def __init__(self, project: Project, seed: str) -> None:
        self.project, self.proxy = project, project.proxy
        self.random, self._dice = random.Random(seed), random.Random(f"{seed} faults")
        # For good, as on a real registry: BuildKit remembers a host's scheme.
        self.proxy.auth = self.random.choice((None, "basic", "token", "token"))
        self.tally: Counter[str] = Counter()
        self._requests = 60  # in the last run that ended well; few at first, so that the first kill strikes

    def night(self, number: int) -> None:
        when = datetime(2026, 1, 1, 5, tzinfo=UTC) + timedelta(days=number)
        date = f"{when:%y%m%d%H}"
        self._change_habits()
        if self.random.random() < 0.85:
            self.project.move_upstream()
        kills = self.random.choice((0, 1, 1, 1, 2)) if number else 1
        for attempt in range(MOST_RUNS):
            if self.project.has_lock(date):
                self.project.move_upstream()  # which the night must not notice
                arguments = self.random.choice((["--failed"], ["--night", date]))
            else:
                self.project.expect(date)
                arguments = ["--date", when.isoformat()]
            if self.random.random() < 0.2:
                shutil.rmtree(self.project.folder / ".nightly", ignore_errors=True)  # a throw-away runner
            finished = self._run(arguments, kill=attempt < kills)
            self.project.audit_tags()
            if finished:
                self.project.audit_night(date)
                self.tally["nights"] += 1
                return
        raise Broken(f"night {date} is not finished after {MOST_RUNS} runs")

    def _change_habits(self) -> None:
        choose, proxy = self.random.choice, self.proxy
        proxy.token_uses, proxy.missing = choose((15, 1000)), choose((401, 403, 404))
        proxy.page, proxy.tells_digests = choose((None, 40)), choose((True, True, False))
        proxy.immutable = choose((None, r"^v-\d-\d+$|^nightly-key-"))
        rate = choose((0.005, 0.02, 0.04))
        proxy.at_random = lambda: self._dice.choice(FAULTS) if self._dice.random() < rate else None

    def _run(self, arguments: list[str], kill: bool) -> bool:
        """Whether the run ended well. A kill comes some way into its requests, whatever the machine's speed."""
        number = self.random.choice((signal.SIGKILL, signal.SIGKILL, signal.SIGTERM))
        share, delay = self.random.random(), self.random.uniform(0, 0.2)
        start, sent = len(self.proxy.seen), False
        with self.project.running(arguments) as process:
            deadline = time.monotonic() + 300
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise Broken("a run hangs")
                if kill and not sent and len(self.proxy.seen) - start >= share * self._requests:
                    time.sleep(delay)
                    process.send_signal(number)
                    sent, deadline = True, time.monotonic() + 30
                time.sleep(0.02)
        code = process.returncode
        self.tally["runs"] += 1
        if sent and code in (-number, 128 + number):
            self.tally[f"ended by {number.name}"] += 1
        elif code in (1, 3):
            self.tally["ended by faults"] += 1
        elif code:
            raise Broken(f"a run ended with {code}")
        else:
            self._requests = max(60, len(self.proxy.seen) - start)
        return code == 0


def nights(box: Sandbox, folder: Path, count: int, seed: str) -> Counter[str]:
    """Run one project's nights, and give the tally. Raises `Broken` for the first broken promise."""
    with FaultyRegistry(box.registry) as proxy, steps.counting() as counter:
        chaos = Chaos(project := Project(box, folder, proxy, counter), seed)
        for number in range(count):
            try:
                chaos.night(number)
            except Broken as error:
                raise Broken(f"seed {seed}, night {number + 1}: {error}\n{project.last_words()}") from None
            print(".", end="", file=sys.stderr, flush=True)
        project.audit_history()
        return chaos.tally + Counter(
            {"faults injected": proxy.injected, "steps run": len(counter.ran), "refreshes": project.refreshes()}
        )


def overlapping(box: Sandbox, folder: Path, count: int, seed: str) -> Counter[str]:
    """Run one project's nights two at a time beside prunes, and give the tally."""
    with SlowRegistry(box.registry) as proxy, steps.counting() as counter:
        proxy.dice = random.Random(f"{seed} delays")
        overlap = Overlap(project := Project(box, folder, proxy, counter), seed)
        for number in range(count // 2):
            try:
                overlap.round(number)
            except Broken as error:
                raise Broken(f"seed {seed}, round {number + 1}: {error}\n{project.last_words()}") from None
            print(":", end="", file=sys.stderr, flush=True)
        return overlap.tally + Counter({"steps run": len(counter.ran), "refreshes": project.refreshes()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nights", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--projects", type=int, default=5, help="independent projects that share the nights")
    options = parser.parse_args()
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"{options.nights} nights with seed {options.seed}", file=sys.stderr)
    with Sandbox(folder / "box") as box, ThreadPoolExecutor(options.projects) as pool:
        counts = [len(range(index, options.nights, options.projects)) for index in range(options.projects)]
        futures = [
            pool.submit(
                overlapping if index % 2 else nights, box, folder / f"p{index}", count, f"{options.seed}.{index}"
            )
            for index, count in enumerate(counts)
        ]
        errors = [error for future in futures if (error := future.exception())]
    print(file=sys.stderr)
    if errors:
        sys.exit("\n\n".join([*(f"{type(error).__name__}: {error}" for error in errors), f"all is kept in {folder}"]))
    shutil.rmtree(folder, ignore_errors=True)
    tally = sum((future.result() for future in futures), Counter[str]())
    for name, count in [("nights", tally.pop("nights", 0)), ("runs", tally.pop("runs", 0)), *sorted(tally.items())]:
        print(f"{count:6} {name}")
    print(f"no wrong tag, no lost image, no finished build repeated; {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
