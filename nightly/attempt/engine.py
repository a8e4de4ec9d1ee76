"""Puts together what builds and checks images on Docker."""

from collections.abc import Callable
from typing import NamedTuple

from nightly.attempt.model import Options
from nightly.build.model import Builds
from nightly.build.runner import BuildRunner
from nightly.check.command import Commands
from nightly.check.local import DockerLanes, PlatformEngines
from nightly.check.runner import CheckRunner
from nightly.config.model import Config
from nightly.engine.buildx import docker_endpoints
from nightly.plan.tree import Snapshots
from nightly.records.store import Logs


class Engine(NamedTuple):
    """All that one scope's attempts need of Docker."""

    builds: Builds
    checks: CheckRunner


# The last argument is the engine whose builders the new one takes turns on.
MakeEngine = Callable[[Config, Logs, Options, Snapshots, Engine | None], Engine]


def docker_engine(config: Config, logs: Logs, options: Options, snapshots: Snapshots, beside: Engine | None) -> Engine:
    """Builds through buildx, and checks through the SDK. Neither is reached until there is work for it."""
    store, state = logs.store, logs.state
    commands = Commands(config, store, state, snapshots)
    engines = PlatformEngines(DockerLanes(config, state), config.build.builders, docker_endpoints)
    checks = CheckRunner(
        store, commands, engines, logs, chosen_baseline=bool(options.against), rebaseline=options.rebaseline
    )
    builds = BuildRunner(config, store, state, snapshots, options.jobs)
    if beside:
        assert isinstance(beside.builds, BuildRunner)
        builds.share_builders_of(beside.builds)
    return Engine(builds, checks)
