"""Tries each thing that a night depends on."""

import functools
import shutil
from collections.abc import Callable, Iterator

from nightly.engine import buildx
from nightly.plan.planner import Planner
from nightly.run.inputs import load_secrets
from nightly.store.registry import Repository
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import process, text

Examination = tuple[str, Callable[[], str]]


def of_machine(state: State) -> Iterator[Examination]:
    def engine() -> str:
        from nightly.engine.containers import Containers

        return Containers("doctor").version

    def disk() -> str:
        existing = next(folder for folder in (state.folder, *state.folder.parents) if folder.exists())
        return f"{text.size(shutil.disk_usage(existing).free)} free for {state.folder}"

    yield "git", lambda: process.capture(["git", "--version"])[1]
    yield "buildx", buildx.version
    yield "engine", engine
    yield "disk", disk


def of_project(planner: Planner, store: Store) -> Iterator[Examination]:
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

    def push(repository: Repository) -> str:
        repository.check_push_access()
        return repository.name

    yield "configuration", configuration
    names: list[str | None] = [member.name for member in config.build.builders]
    for name in names or [None]:
        yield "builder", functools.partial(builder, name)
    yield "secrets", secrets
    if not store.registry:
        yield "registry", lambda: "none; images go to the local engine"
        return
    for image in (*config.images, f"{store.name}-records", f"{store.name}-cache"):
        yield "push", functools.partial(push, store.registry.repository(image))
