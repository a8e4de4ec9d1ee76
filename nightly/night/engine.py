"""Puts together what builds and checks images on Docker."""

from collections.abc import Callable
from typing import NamedTuple

from nightly.build.model import Builds
from nightly.build.runner import BuildRunner
from nightly.check.command import Commands
from nightly.check.local import DockerLanes, PlatformEngines
from nightly.check.model import Checks
from nightly.check.runner import CheckRunner
from nightly.config.model import Config
from nightly.engine.buildx import docker_endpoints
from nightly.engine.model import ContainerEngine
from nightly.night.request import Options
from nightly.plan.tree import Snapshots
from nightly.records.logs import Logs
from nightly.records.store import Store
from nightly.support.state import State


class Engine(NamedTuple):
    """All that a night needs of Docker."""

    builds: Builds
    checks: Checks


MakeEngine = Callable[[Config, Store, State, Options, Snapshots, Logs], Engine]


def docker_lanes(config: Config, state: State) -> DockerLanes:
    """The local lanes. Their first use removes the containers that a killed run with this state folder left."""

    def connect(endpoint: str | None) -> ContainerEngine:
        from nightly.engine.containers import Containers  # the SDK is slow to import

        return Containers(state.owner, endpoint)

    return DockerLanes(config, state, connect)


def docker_engine(
    config: Config, store: Store, state: State, options: Options, snapshots: Snapshots, logs: Logs
) -> Engine:
    """Builds through buildx, and checks through the SDK. Neither is reached until there is work for it."""
    commands = Commands(config, store, state, snapshots)
    engines = PlatformEngines(docker_lanes(config, state), config.build.builders, docker_endpoints)
    return Engine(
        BuildRunner(config, store, state, snapshots, options.jobs),
        CheckRunner(
            store, commands, engines, logs, chosen_baseline=bool(options.against), rebaseline=options.rebaseline
        ),
    )
