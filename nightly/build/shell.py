"""Opens a shell where a build's step failed: in a container on the local engine, whichever builder makes its image."""

import csv
import functools
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nightly.build.failed_step import TARGET, FailedStep
from nightly.build.model import BuildOrder
from nightly.build.push import PUSHING
from nightly.build.runner import BuildRunner
from nightly.engine import buildx
from nightly.engine.containers import RUN_VARIABLE, Container, Containers
from nightly.engine.images import EngineImages
from nightly.support import stop
from nightly.support.errors import NightlyError, logger, only_warning

_DEFAULT_SHELL = ("/bin/sh", "-c")


def open_shell(
    runner: BuildRunner, order: BuildOrder, step: FailedStep, engine: Containers, command: Sequence[str]
) -> int:
    """Builds up to the step, runs the command there on this terminal, and gives its exit code."""
    name, images = f"nightly-shell:{uuid.uuid4().hex[:12]}", EngineImages()
    image = order.build.image.model_copy(update={"target": TARGET})
    build = replace(order.build, image=image, dockerfile=step.dockerfile())
    order = replace(order, build=build, on_step=_in_plain_words(order.on_step))
    try:
        request = runner.load(order, step.platform, name)
    except buildx.BuildFailed as failure:
        raise NightlyError(
            f"could not build as far as that step: {failure.diagnosis.step}: {failure}\n{failure.diagnosis.excerpt}"
        ) from None
    try:
        return engine.interact(_container(step, request, name, images.settings(name), command))
    finally:
        with stop.shielded(), only_warning(f"remove the image {name}"):
            images.remove(name)


def _in_plain_words(say: Callable[[str], None]) -> Callable[[str], None]:
    """The steps that nightly adds to the Dockerfile mean nothing to its author, so one line stands for them all."""
    say_once = functools.cache(say)

    def on_step(step: str) -> None:
        if re.match(rf"\[(\S+ )?{TARGET}(-mounts)? ", step):
            say_once("copying what the step mounts")
        elif step.startswith(PUSHING):
            say_once("loading the image into the Docker engine")
        else:
            say(step.replace(f"{TARGET}-base ", ""))  # the name that a stage without one was given

    return on_step


def _container(
    step: FailedStep, request: buildx.BuildRequest, image: str, settings: dict[str, Any], command: Sequence[str]
) -> Container:
    """The mounts that are no part of the image come with the container. So no layer has a secret."""
    workdir, secrets = settings.get("WorkingDir") or "/", _secrets(request)
    env, files, tmpfs = {RUN_VARIABLE: step.command(settings.get("Shell") or _DEFAULT_SHELL)}, {}, []
    for mount in step.mounts:
        secret_id = mount.options.get("id") or posixpath.basename(mount.target)
        if mount.kind == "tmpfs":
            tmpfs.append(posixpath.join(workdir, mount.target))
        elif mount.kind == "ssh":
            logger.warning("the step mounts an ssh agent, which this shell does not have")
        elif mount.kind == "secret" and secret_id in secrets:
            if "env" in mount.options:
                env[mount.options["env"] or secret_id] = secrets[secret_id].decode(errors="replace")
            if mount.target or "env" not in mount.options:
                path = posixpath.join(workdir, mount.target) if mount.target else secret_id
                files[path] = secrets[secret_id]
    network = step.network or request.values_of("--network")[-1]
    return Container(image, command, 0, env=env, secrets=files, tmpfs=tmpfs, network=network)


def _secrets(request: buildx.BuildRequest) -> dict[str, bytes]:
    """All that the build may mount, by id: the project's, and those that tell it its share of the builder."""
    secrets = {}
    for row in csv.reader(request.values_of("--secret")):
        options = dict(option.split("=", 1) for option in row)
        value = Path(options["src"]).read_bytes() if "src" in options else os.fsencode(os.environ[options["env"]])
        secrets[options["id"]] = value
    return secrets
