"""Calling the installed `nightly`, start-up time and all."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import yaml


def command(verb: str, folder: Path, config: Mapping[str, object], *options: str) -> list[str]:
    """Write `config` into `folder`, and return the command line that uses it."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "nightly.yml"
    file.write_text(yaml.safe_dump(dict(config), sort_keys=False))
    program = Path(sys.executable).with_name("nightly")
    return [str(program), verb, "-c", str(file), "--state", str(folder / "state"), "--json", *options]


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(*measures: Callable[[], float], rounds: int) -> list[float]:
    """The measures take turns, so that a busy moment does not fall on just one."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]
