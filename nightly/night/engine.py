"""Puts together what builds and checks images on Docker."""

from collections.abc import Callable
from typing import NamedTuple

from nightly.build.model import Builds
from nightly.build.runner import BuildRunner
from nightly.check.command import Commands
from nightly.check.local import DockerLanes, PlatformEngines
from nightly.check.runner import CheckRunner
from nightly.config.model import Config
from nightly.engine.buildx import docker_endpoints
from nightly.night.request import Options
from nightly.plan.tree import Snapshots
from nightly.records.store import Logs, Store
from nightly.support.state import State


class Engine(NamedTuple):
    """All that a night needs of Docker."""

    builds: Builds
    checks: CheckRunner


MakeEngine = Callable[[Config, Store, State, Options, Snapshots, Logs], Engine]


def docker_engine(
    config: Config, store: Store, state: State, options: Options, snapshots: Snapshots, logs: Logs
) -> Engine:
    """Builds through buildx, and checks through the SDK. Neither is reached until there is work for it."""
    commands = Commands(config, store, state, snapshots)
    engines = PlatformEngines(DockerLanes(config, state), config.build.builders, docker_endpoints)
    checks = CheckRunner(
        store, commands, engines, logs, chosen_baseline=bool(options.against), rebaseline=options.rebaseline
    )
    return Engine(BuildRunner(config, store, state, snapshots, options.jobs), checks)
