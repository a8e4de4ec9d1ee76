"""Tries each thing that a night depends on."""

import functools
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nightly.build.inputs import load_secrets
from nightly.engine import buildx
from nightly.night import locking
from nightly.night.request import LockChoice
from nightly.night.workspace import Workspace
from nightly.store.state import State
from nightly.support import process, stop, text
from nightly.support.errors import NightlyError


class Examination(NamedTuple):
    """One thing to try. `run` says what it found, or raises."""

    name: str
    run: Callable[[], str]


class Finding(NamedTuple):
    """What an examination found. The exit code is 0 if all is well."""

    name: str
    detail: str
    exit_code: int


def examine(space: Workspace) -> list[Finding]:
    """Tries the machine and, if its configuration loads, the project."""
    loaded = _finding(Examination("configuration", lambda: str(space.project and space.store)))
    if loaded.exit_code:
        return [*stop.in_parallel(_finding, _of_machine(space.state)), loaded]
    return stop.in_parallel(_finding, [*_of_machine(space.state), *_of_project(space)])


def _finding(examination: Examination) -> Finding:
    try:
        return Finding(examination.name, examination.run(), 0)
    except NightlyError as error:
        return Finding(examination.name, str(error), error.exit_code)


def _of_machine(state: State) -> Iterator[Examination]:
    def engine() -> str:
        from nightly.engine.containers import Containers

        return Containers("doctor").version

    def disk() -> str:
        existing = next(folder for folder in (state.folder, *state.folder.parents) if folder.exists())
        return f"{text.size(shutil.disk_usage(existing).free)} free for {state.folder}"

    yield Examination("git", lambda: process.capture(["git", "--version"])[1])
    yield Examination("buildx", buildx.version)
    yield Examination("engine", engine)
    yield Examination("disk", disk)


def _of_project(space: Workspace) -> Iterator[Examination]:
    planner, store = space.planner, space.store
    config = planner.project.config

    def builder(name: str | None) -> str:
        found = buildx.inspect(name)
        cache = "" if found.exports_cache else "; cannot export a layer cache without the containerd image store"
        return f"{found.name}: {found.driver} driver, BuildKit {found.version}, {', '.join(found.platforms[:1])}{cache}"

    def configuration() -> str:
        cells, images = len(planner.project.cells), len(planner.offline().jobs)
        return f"{text.counted(cells, 'cell')}, {text.counted(images, 'image')}"

    def secrets() -> str:
        load_secrets(config.build)
        return ", ".join(config.build.secrets) or "none are configured"

    def push(image: str) -> str:
        store.images.check_push_access(image)
        return store.images.name(image)

    def upstreams() -> str:
        lock = locking.plan_from(space, locking.lock_sources(space, LockChoice(), None), not store.in_registry).lock
        if lock.errors:
            raise NightlyError("\n".join(lock.errors.values()))
        return f"{text.counted(len(lock.sources), 'source')}, {text.counted(len(lock.bases), 'base')}"

    yield Examination("configuration", configuration)
    names: list[str | None] = [member.name for member in config.build.builders]
    for name in names or [None]:
        yield Examination("builder", functools.partial(builder, name))
    yield Examination("secrets", secrets)
    if store.in_registry:
        for image in (*config.images, f"{store.name}-records", f"{store.name}-cache"):
            yield Examination("push", functools.partial(push, image))
    else:
        yield Examination("registry", lambda: "none; images go to the local engine")
    yield Examination("upstreams", upstreams)
