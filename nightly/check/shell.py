"""Opens a shell where a check ran: in its lane, with its files, variables, secrets, caches and GPUs."""

import shlex
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from nightly.check.command import Commands
from nightly.check.model import ShellLane
from nightly.engine.containers import RUN_VARIABLE
from nightly.plan.model import Job, PlannedCheck


def open_shell(
    commands: Commands,
    local_lanes: ShellLane,
    job: Job,
    check: PlannedCheck,
    image: tuple[str, str],
    command: Sequence[str],
    say: Callable[[str], None],
) -> int:
    """Runs the command on this terminal, and gives its exit code. `image` is a reference and its platform."""
    reference, platform = image
    commands.prepare(check)
    spec = check.spec.model_copy(update={"env": {RUN_VARIABLE: shlex.join(check.spec.command), **check.spec.env}})
    task = replace(
        commands.task(job, check, platform, lambda text: say(text.removeprefix("nightly: ").strip())),
        name=uuid.uuid4().hex[:16],  # so that it takes up no job of a night
        spec=spec,
        images=[reference],
        tests=check.tests,
        on_wait=lambda why: say(f"queued: {why}"),
    )
    return (commands.cluster_of(check) or local_lanes).interact(task, command)
