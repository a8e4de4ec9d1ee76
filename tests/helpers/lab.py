"""A small project on the sandbox, driven through the command line as a user would."""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import requests
import yaml

from sandbox import Sandbox

ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.index.v1",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.list.v2",
        "docker.distribution.manifest.v2",
    )
)
NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}
# The upstream's build.sh stands for the compiler. /token differs each time that the step really runs.
DOCKERFILE = """\
FROM base
ARG N
RUN --mount=from=up,target=/src sh /src/build.sh && cp /src/version.txt / && cat /proc/sys/kernel/random/uuid > /token
"""


@contextlib.contextmanager
def temporary_box(tmp_path_factory):
    """A sandbox of which only the logs stay. Its images can take gigabytes, and pytest keeps its folders."""
    with Sandbox(tmp_path_factory.mktemp("box")) as box:
        yield box
    for part in ("engine", "registry"):
        shutil.rmtree(box.folder / part / "data", ignore_errors=True)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def places(record):
    return {(image["cell"], image["image"]): image for image in record["images"]}


def statuses(record):
    return {f"{image['cell']}/{image['image']}": image["status"] for image in record["images"]}


class Lab:
    """Starts as one source `up`, one cell `v-1` and one image `app`. Change `config`; it is saved before each call."""

    def __init__(self, box, folder, name):
        self.box, self.folder, self.name = box, folder, name
        self.registry = f"{box.registry}/{name}"
        self.env = dict(box.env)
        self.base = box.busybox(f"{name}/base:1", marker=name)
        self.up = self.repo("up")
        self.up.commit({"version.txt": "1.0\n", "build.sh": "echo compiling\n"})
        self.write("app/Dockerfile", DOCKERFILE)
        self.app = {
            "context": "app",
            "bases": {"base": self.base},
            "sources": ["up"],
            "args": {"N": "${{ matrix.n }}"},
            "tags": ["${{ cell }}-${{ date }}"],
            "moving-tags": ["${{ cell }}"],
        }
        self.config = {
            "registry": self.registry,
            "sources": {"up": {"git": self.up.url, "version-file": "version.txt"}},
            "variants": {"v": {"matrix": {"n": [1]}}},
            "images": {"app": self.app},
            "build": {"network": "none"},
        }
        self.prefix, self.program = [], [sys.executable, "-m", "nightly"]
        self._days = itertools.count()
        self._processes = []

    def repo(self, name):
        return self.box.repo(f"{self.name}-{name}")

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def cells(self, *values):
        self.config["variants"]["v"]["matrix"]["n"] = list(values)

    def add_child(self, run="true"):
        """An image `child` on top of `app`."""
        self.write("child/Dockerfile", f"FROM app\nRUN {run}\n")
        child = {"context": "child", "needs": ["app"], "tags": self.app["tags"], "moving-tags": ["${{ cell }}"]}
        return self.config["images"].setdefault("child", child)

    def save(self):
        self.write("nightly.yml", yaml.safe_dump(self.config, sort_keys=False))

    def start(self, *arguments, env=None, **options):
        self.save()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder, **options}
        command = [*self.prefix, *self.program, *map(str, arguments)]
        self._processes.append(subprocess.Popen(command, env=self.env | (env or {}), text=True, **options))
        return self._processes[-1]

    def end(self):
        """Ends what still runs. A night that is killed leaves its containers, which the next test must not find."""
        for process in self._processes:
            process.kill()
            process.wait()
        if any(process.returncode < 0 for process in self._processes):
            left = self.box.docker("ps", "--all", "--quiet", "--filter=label=nightly.owner").split()
            self.box.docker("rm", "--force", *left, check=False)

    def run(self, *arguments, code=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate()
        assert "Traceback" not in err, err
        assert process.returncode == code, f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def next_date(self):
        """2026-01-01 at 05:00, then a day later each time."""
        return (datetime(2026, 1, 1, 5, tzinfo=UTC) + timedelta(days=next(self._days))).isoformat()

    def night(self, *arguments, **options):
        """Builds the next night, and gives its record."""
        return self.json("build", "--date", self.next_date(), *arguments, **options)

    def digest(self, image, tag):
        """Asks the registry itself."""
        url = f"http://{self.box.registry}/v2/{self.name}/{image}/manifests/{tag}"
        return requests.head(url, headers={"Accept": ACCEPT}, timeout=30).headers.get("Docker-Content-Digest")

    def tags(self, image):
        reply = requests.get(f"http://{self.box.registry}/v2/{self.name}/{image}/tags/list", timeout=30)
        return sorted(reply.json().get("tags") or [])

    def public_tags(self, image):
        return [tag for tag in self.tags(image) if not tag.startswith("nightly-key-")]

    def read(self, reference, path):
        return self.box.docker("run", "--rm", "--network=none", reference, "cat", path).strip()


def wheels(lab, *arguments, **options):
    done = lab.json("export", "v-1", "--path", "/wheels", "-o", "dist", *arguments, **options)
    return {file["path"]: (lab.folder / "dist" / file["path"]).read_text() for file in done["files"]}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
