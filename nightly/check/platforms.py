"""Finds the engine on which one platform of a multi-platform image is checked."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nightly.check.command import Commands
from nightly.config.model import PoolMember
from nightly.support.errors import NightlyError
from nightly.support.failures import CannotRun
from nightly.support.once import Memo

# What a processor runs besides its own platform. Nothing is checked under emulation, which is slow and has no GPU.
_ALSO_RUNS = {"linux/amd64": ("linux/amd64/", "linux/386"), "linux/arm64": ("linux/arm/",)}


class PlatformEngine(NamedTuple):
    """An engine that can run a platform."""

    commands: Commands
    is_native: bool  # it would choose this platform from an index by itself


class PlatformEngines:
    """The default engine, and the Docker engines behind the pool's builders."""

    def __init__(
        self, default: Commands, members: Sequence[PoolMember], endpoints_of: Callable[[str], list[str]]
    ) -> None:
        """`endpoints_of` lists the Docker engines that a builder runs on."""
        self._default, self._members, self._endpoints_of = default, members, endpoints_of
        self._endpoints: Memo[list[str]] = Memo()
        self._commands: Memo[Commands] = Memo()

    def for_platform(self, platform: str) -> PlatformEngine:
        """Returns the first engine that runs the platform, and raises CannotRun if there is none."""
        wanted, problems = platform.removesuffix("/v8"), []
        for commands, member in self._candidates(wanted):
            try:
                own = commands.engine().platform
            except NightlyError as error:
                problems.append(f"{member.name if member else 'this machine'}: {error}")
                continue
            listed = member is not None and platform in member.platforms
            if own == wanted or (listed and wanted.startswith(_ALSO_RUNS.get(own, ()))):
                return PlatformEngine(commands, is_native=own == wanted)
        advice = "; ".join(problems) or "add a builder on one to build.builders"
        raise CannotRun(f"no Docker engine runs {platform} ({advice})")

    def _candidates(self, wanted: str) -> Iterator[tuple[Commands, PoolMember | None]]:
        yield self._default, None
        for member in self._members:
            if not member.platforms or wanted in (listed.removesuffix("/v8") for listed in member.platforms):
                for endpoint in self._endpoints(member.name, functools.partial(self._endpoints_of, member.name)):
                    yield self._commands(endpoint, functools.partial(self._default.on_engine, endpoint)), member
