"""The images of a Slurm lane: where their converted copies lie, and how one is entered as on Docker.

Apptainer and enroot each convert an image into one file, which takes minutes. The first job that needs a digest does
that, and leaves the file in the lane's folder for all later jobs.
"""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nightly.config import model
from nightly.plan.recipe import native_platform
from nightly.registry.images import RegistryImages
from nightly.registry.session import find_login
from nightly.support.reference import Reference, is_loopback
from nightly.support.state import State
from nightly.support.text import fingerprint

_ENDINGS = {"apptainer": "sif", "pyxis": "sqsh"}
_SET_BY_SLURM = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
# Docker takes HOME from the image's list of users. A check runs as the login here, who may not write there.
_FIND_HOME = """\
HOME=/
[ ! -r /etc/passwd ] || while IFS=: read -r _name _ _id _ _ _home _; do
    case $_user in "$_name" | "$_id") HOME=$_home; break ;; esac
done </etc/passwd
case $_user in root | 0) HOME=/root ;; esac
[ -w "$HOME" ] || HOME=/tmp
export HOME"""


def lane_folder(settings: model.Slurm, state: State) -> Path:
    """The folder that a lane's nodes share with this machine."""
    return Path(settings.folder or state.slurm).absolute()


def images_folder(settings: model.Slurm, state: State, project: str) -> Path:
    """Where a lane keeps its converted images. Projects and users that share a `folder` each have their own."""
    return lane_folder(settings, state) / f"images-{fingerprint([project, os.getuid()], 12)}"


def converted_images(config: model.Config, state: State, project: str) -> Iterator[tuple[str, Path]]:
    """Yields each file that the project's lanes keep, after the digest of its image."""
    folders = {images_folder(lane.slurm, state, project) for lane in config.lanes.values() if lane.slurm}
    for folder in sorted(folders):
        for lock in sorted(folder.glob("*.lock")):  # which even a conversion that failed has left
            yield f"sha256:{lock.name.partition('.')[0]}", lock.with_suffix("")


def remove_converted(path: Path) -> None:
    """Deletes a converted image. A job that runs in it has a hard link."""
    path.unlink(missing_ok=True)
    Path(f"{path}.lock").unlink(missing_ok=True)


def describe(image: str, number: int, runtime: str, job_folder: Path, kept_in: Path) -> None:
    """Writes the files from which batch.sh gets and runs an image."""
    reference = Reference.parse(image)
    converted = kept_in / f"{reference.digest.partition(':')[2]}.{_ENDINGS[runtime]}"
    # enroot takes a digest in the place of a tag.
    address = image if runtime == "apptainer" else f"{reference.host}#{reference.repository}:{reference.digest}"
    (job_folder / f"image-{number}").write_text(f"docker://{address}\n{converted}\n")
    (job_folder / f"nodes/enter-{number}.sh").write_text(_entering(_settings(reference), runtime), encoding="utf-8")
    login = job_folder / f"login-{number}"
    login.touch(0o600)
    if runtime == "apptainer":
        login.write_text(_apptainer_login(reference.host))


def _settings(image: Reference) -> dict[str, Any]:
    images, digest = RegistryImages(image.host), image.digest
    if not images.digest(image.repository, digest):
        return {}  # the pull fails, and says why
    if images.children(image.repository, digest):
        digest = images.platform_digest(image.repository, digest, native_platform())
    return images.settings(image.repository, digest)


def _entering(settings: dict[str, Any], runtime: str) -> str:
    """Shell that gives a command the image's variables and working directory.

    Apptainer would run each value through a shell, and heeds neither WORKDIR nor HOME.
    """
    variables = dict(entry.partition("=")[::2] for entry in settings.get("Env") or ())
    lines = ["unset LANG"]  # Apptainer's own
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in _SET_BY_SLURM:
            continue
        # --nv puts the driver's libraries on this path.
        drivers = ":$LD_LIBRARY_PATH" if (name, runtime) == ("LD_LIBRARY_PATH", "apptainer") else ""
        # Without `command`, bash would end at a variable that it holds read-only, such as UID.
        lines.append(f'command export {name}={shlex.quote(value)}"{drivers}" 2>/dev/null')
    if "HOME" not in variables:
        user = (settings.get("User") or "root").partition(":")[0]
        lines += [f"_user={shlex.quote(user)}", _FIND_HOME]
    return "\n".join([*lines, f"cd {shlex.quote(settings.get('WorkingDir') or '/')}", ""])


def _apptainer_login(host: str) -> str:
    """Shell that has Apptainer pull as Docker would."""
    variables = {"APPTAINER_NO_HTTPS": "1"} if is_loopback(host) else {}
    login = find_login(host)
    if login and login.password:
        variables |= {"APPTAINER_DOCKER_USERNAME": login.username, "APPTAINER_DOCKER_PASSWORD": login.password}
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
