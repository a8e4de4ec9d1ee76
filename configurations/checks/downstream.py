"""Runs a slice of another project's tests on this image's torch. Its arguments go to pytest.

PROJECT is what pip should fetch the source of, such as `name==1.0`, and PACKAGES is all that its tests need. Both go
into a scratch folder, and may replace nothing that the image has: the image is what is being tested.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PIP_SETTINGS = Path("/run/secrets/pip-conf")
CANNOT_RUN = 125  # with a lower code, nightly would look for failed tests


def pip(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stdout, f"pip could not {arguments[0]} what the suite needs", sep="\n")
        sys.exit(CANNOT_RUN)
    return done.stdout


def fetch(project: str, scratch: Path) -> Path:
    name = re.split(r"[^\w.-]", project)[0]
    pip("download", "--no-deps", f"--no-binary={name}", f"--dest={scratch}/archive", project)
    (archive,) = (scratch / "archive").iterdir()
    shutil.unpack_archive(archive, scratch / "source")
    (source,) = (scratch / "source").iterdir()
    return source


def install(packages: list[str], scratch: Path) -> str:
    (scratch / "constraints.txt").write_text(pip("list", "--format=freeze"))
    pip(
        "install",
        "--no-compile",
        "--no-warn-script-location",
        f"--prefix={scratch}",
        "-c",
        scratch / "constraints.txt",
        *packages,
    )
    return sysconfig.get_path("purelib", vars={"base": str(scratch)})


def main() -> None:
    if PIP_SETTINGS.exists():
        os.environ["PIP_CONFIG_FILE"] = str(PIP_SETTINGS)
    scratch = Path(tempfile.mkdtemp())
    source = fetch(os.environ["PROJECT"], scratch)
    installed = install(["pytest", *shlex.split(os.environ.get("PACKAGES", ""))], scratch)
    # The project runs from its source folder, so that its limits on torch's version do not count.
    paths = [source, source / "src", installed, "/nightly-tests", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.chdir(source)
    options = ["-p", "nightly_tests", "--continue-on-collection-errors", "--rootdir=.", "--quiet", "--tb=short"]
    report = f"--junitxml={os.environ['NIGHTLY_OUT']}/junit.xml"
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options, report, *sys.argv[1:]])


if __name__ == "__main__":
    main()
