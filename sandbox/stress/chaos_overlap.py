"""Two nights and a prune at once, as if on three machines, with slow writes and kills."""

import contextlib
import random
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

from sandbox.fakes.faults import FaultyRegistry
from sandbox.fakes.httpd import Answer, Request
from sandbox.stress.chaos_project import Broken, Project

KEEP_LAST = 2
_MOST_TRIES = 6


class SlowRegistry(FaultyRegistry):
    """Holds some deletions and writes of moving tags back for seconds, so that others overtake them."""

    dice = random.Random()

    def _route(self, request: Request) -> Answer:
        moves_tag = request.method == "PUT" and request.path.endswith(("/v-1", "/v-2"))
        if (moves_tag or request.method == "DELETE") and self.dice.random() < (0.4 if moves_tag else 0.08):
            time.sleep(self.dice.uniform(1, 5))
        return super()._route(request)


class Overlap:
    """The rounds of one project. The seed fixes the choices, though not how the processes interleave."""

    def __init__(self, project: Project, seed: str) -> None:
        self.project, self.random = project, random.Random(seed)
        self.tally: Counter[str] = Counter()
        self._versions: list[int] = []  # of the nights so far

    def round(self, number: int) -> None:
        """Runs two nights an hour apart beside a prune, finishes what was killed, and audits both nights."""
        first = datetime(2026, 1, 1, 5, tzinfo=UTC) + timedelta(days=number)
        kept = self._versions[-KEEP_LAST:]
        doomed = self._versions[-KEEP_LAST - 2 : -KEEP_LAST]  # what this round's prune deletes
        commands = {
            "early": self._night(first, doomed),
            "late": self._night(first + timedelta(hours=1), kept),
            "pruner": ["prune", "--keep-last", str(KEEP_LAST), "--yes"],
        }
        current = self.project.current_own_tags()
        self.project.asked()
        codes = self._at_once(commands)
        for machine, code in codes.items():
            for _ in range(_MOST_TRIES if code else 0):
                self.tally["runs"] += 1
                with self.project.started(commands[machine], machine) as process:
                    if not process.wait(300):
                        break
            else:
                if code:
                    raise Broken(f"{commands[machine]} is not finished after {_MOST_TRIES} more runs")
        self.project.audit_tags(in_order=False)
        self.project.audit_night(f"{first:%y%m%d}05", newest=False)
        self.project.audit_night(f"{first:%y%m%d}06")
        # With an old image wanted again the prune may win, but the last night's images it must never touch.
        if again := current & self.project.asked():
            raise Broken(f"finished builds were repeated: {sorted(again)}")
        self.tally.update({"nights": 2, "nights beside another and a prune": 2, "prunes": 1})

    def _night(self, when: datetime, old_versions: list[int]) -> list[str]:
        if old_versions and self.random.random() < 0.6:
            version = self.random.choice(old_versions)
        else:
            version = self.project.move_upstream()
        self._versions.append(version)
        self.project.expect(f"{when:%y%m%d%H}", version)
        return ["build", "--date", when.isoformat(), "--ref", f"up={self.project.commits[version]}", "--publish"]

    def _at_once(self, commands: dict[str, list[str]]) -> dict[str, int]:
        with contextlib.ExitStack() as stack:
            processes = {}
            for machine in self.random.sample(sorted(commands), len(commands)):
                processes[machine] = stack.enter_context(self.project.started(commands[machine], machine))
                time.sleep(self.random.uniform(0, 1.5))
            if self.random.random() < 0.3:
                time.sleep(self.random.uniform(0, 4))
                victim = processes[self.random.choice(sorted(processes))]
                self.tally["ended by SIGKILL"] += victim.poll() is None
                victim.kill()
            self.tally["runs"] += len(processes)
            return {machine: process.wait(600) for machine, process in processes.items()}
