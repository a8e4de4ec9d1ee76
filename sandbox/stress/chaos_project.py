"""The project that `make chaos` builds, and its audits. They ask the registry and the steps, never nightly."""

import contextlib
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from sandbox import Sandbox
from sandbox.fakes.faults import FaultyRegistry, docker_config
from sandbox.fakes.steps import Steps

_PLACES = (("app", "v-1"), ("app", "v-2"), ("child", "v-1"), ("child", "v-2"))
_KEY_END = len("nightly-key-") + 32
_REFRESH = re.compile(r"-g\d{8}$")
_ACCEPT = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"


class Broken(Exception):
    """A promise was not kept."""


def _identity(image: str, cell: str, version: int) -> str:
    """What the right image says of itself in /identity, and its step when it calls home."""
    return f"app-{version}" + (f"-{cell}" if image == "child" else "")


class Project:
    """Two cells share `app`, which has a check, and each builds its own `child` on that."""

    def __init__(self, box: Sandbox, folder: Path, proxy: FaultyRegistry, steps: Steps) -> None:
        self.folder, self.proxy, self.steps = folder, proxy, steps
        self._name = f"chaos-{uuid.uuid4().hex[:8]}"
        self._api = f"http://{box.registry}/v2/{self._name}"
        self._http = requests.Session()
        self._http.trust_env = False
        # The registry answers 500 for a manifest that a killed run's last request is still writing.
        self._http.mount("http://", HTTPAdapter(max_retries=Retry(total=5, backoff_factor=0.2, status_forcelist=[500])))
        self._upstream, self._version = box.repo(self._name), 0
        self._expected: dict[str, int] = {}  # each night's version
        self._identities: dict[str, str] = {}  # by digest
        self._tags: dict[tuple[str, str], str] = {}  # the digest that each was last given
        self._finished: dict[str, str] = {}  # identities by the tag under which the builder pushed them
        self._audited = 0
        self.commits: dict[int, str] = {}  # by version
        self.move_upstream()
        self._write(box)
        self._env = {name: value for name, value in box.env.items() if not name.startswith(("NIGHTLY_", "GITHUB_"))}
        self._env |= docker_config(folder / "docker", box.env, {"auths": {proxy.address: {"auth": proxy.login}}})
        self._env["PATH"] = f"{folder / 'bin'}{os.pathsep}{box.env['PATH']}"

    def _write(self, box: Sandbox) -> None:
        tags = {"tags": ["${{ cell }}-${{ date }}"], "moving-tags": ["${{ cell }}"]}
        app = {"context": "app", "bases": {"base": box.busybox(f"{self._name}/base:1", self._name)}, "sources": ["up"]}
        config = {
            "registry": f"{self.proxy.address}/{self._name}",
            "sources": {"up": {"git": self._upstream.url}},
            "variants": {"v": {"matrix": {"n": [1, 2]}}},
            "images": {
                "app": {**app, **tags, "checks": {"has-identity": {"run": "test -s /identity"}}},
                "child": {"context": "child", "needs": ["app"], "args": {"CELL": "${{ cell }}"}, **tags},
            },
            "build": {"network": "host", "refresh": "2d"},
        }
        call = self.steps.call("$(cat /identity)")
        docker = shlex.quote(shutil.which("docker", path=box.env["PATH"]) or "docker")
        files = {
            "nightly.yml": json.dumps(config),
            "app/Dockerfile": f"FROM base\nRUN --mount=from=up,target=/src cp /src/identity / && {call}\n",
            "child/Dockerfile": f"FROM app\nARG CELL\nRUN printf %s -$CELL >> /identity && {call}\n",
            # The builder's cache could hide a repeated build from the steps' count, so the calls are listed too.
            "bin/docker": f'#!/bin/sh\necho "$*" >> {shlex.quote(str(self.folder / "calls"))}\nexec {docker} "$@"\n',
        }
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        (self.folder / "bin/docker").chmod(0o755)

    def move_upstream(self) -> int:
        """Commits a new version, and gives its number."""
        self._version += 1
        self.commits[self._version] = self._upstream.commit({"identity": f"app-{self._version}"})
        return self._version

    def expect(self, date: str, version: int | None = None) -> None:
        """Notes which version a night must publish: the newest, unless another is named."""
        self._expected[date] = version or self._version

    def has_lock(self, date: str) -> bool:
        return bool(self._digest("nightly-records", f"lock-{date}"))

    @contextlib.contextmanager
    def started(self, arguments: list[str], machine: str = ".nightly") -> Iterator["subprocess.Popen[bytes]"]:
        """Yields a call of nightly with a state folder of that name."""
        log = self.folder / f"output{machine}"
        with log.open("wb") as output:
            command = [sys.executable, "-m", "nightly", *arguments, "--state", machine]
            process = subprocess.Popen(command, cwd=self.folder, env=self._env, stdout=output, stderr=output)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
        if re.search("Traceback|a bug in nightly", log.read_text(errors="replace")):
            raise Broken("a run crashed")

    @contextlib.contextmanager
    def running(self, arguments: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
        """Afterwards, audits that the run built nothing that the registry had when it began."""
        self.audit_tags()
        finished, earlier_steps = dict(self._finished), len(self.steps.ran)
        self.asked()
        with self.started(["build", *arguments]) as process:
            yield process
        asked = self.asked()
        # A refresh runs the steps of a key again under another own tag, and so does the fall back from one.
        new = asked - finished.keys()
        refreshed = {tag[:_KEY_END] for tag in new if _REFRESH.search(tag)}
        refreshed |= {tag[:_KEY_END] for tag in new} & {tag[:_KEY_END] for tag in finished if _REFRESH.search(tag)}
        whole = {identity for tag, identity in finished.items() if tag[:_KEY_END] not in refreshed}
        if again := (asked & finished.keys()) | whole.intersection(self.steps.ran[earlier_steps:]):
            raise Broken(f"finished builds were repeated: {sorted(again)}")

    def asked(self) -> set[str]:
        """The own tags that builders were asked for since the last call."""
        calls = self.folder / "calls"
        tags = set(re.findall(r"--output=\S*:(nightly-key-[\w-]+)", calls.read_text())) if calls.exists() else set()
        calls.write_text("")
        return tags

    def current_own_tags(self) -> set[str]:
        """The own tags of the images that the moving tags name."""
        digests = {self._digest(image, cell) for image, cell in _PLACES}
        return {tag for _, tag, digest in self.proxy.tagged if digest in digests and tag.startswith("nightly-key-")}

    def refreshes(self) -> int:
        """How many generations have been built."""
        return len({found[0] for _, tag, _ in self.proxy.tagged if (found := _REFRESH.search(tag))})

    def last_words(self) -> str:
        return "\n".join(log.read_text(errors="replace")[-3000:] for log in sorted(self.folder.glob("output*")))

    def audit_tags(self, in_order: bool = True) -> None:
        """Judges every write of a tag. Where nights overlap, a moving tag is judged only once they have ended."""
        for repository, tag, digest in self.proxy.tagged[self._audited :]:
            self._audited += 1
            if (image := repository.rpartition("/")[2]) not in ("app", "child") or ":" in tag:
                continue
            if not in_order and not (tag[4:].isdigit() and self._digest(image, digest)):
                continue  # nor can what a prune has deleted be read
            identity, before = self._read_identity(image, digest), self._tags.get((image, tag))
            self._tags[image, tag] = digest
            if tag.startswith("nightly-key-"):
                self._finished[tag] = identity
                continue
            cell, date = tag[:3], tag[4:]
            if identity != _identity(image, cell, self._expected[date or max(self._expected)]):
                raise Broken(f"wrong tag: {image}:{tag} was put on {identity}")
            if date and before not in (None, digest):
                raise Broken(f"wrong tag: {image}:{tag} was moved")

    def audit_night(self, date: str, newest: bool = True) -> None:
        for image, cell in _PLACES:
            if not (digest := self._digest(image, f"{cell}-{date}")):
                raise Broken(f"lost image: {image}:{cell}-{date}")
            if (identity := self._read_identity(image, digest)) != _identity(image, cell, self._expected[date]):
                raise Broken(f"wrong tag: {image}:{cell}-{date} names {identity}")
            if identity not in self.steps.ran:
                raise Broken(f"the step of {identity} was not counted")
            if newest and self._digest(image, cell) != digest:
                raise Broken(f"wrong tag: {image}:{cell} does not follow night {date}")

    def audit_history(self) -> None:
        self._identities.clear()
        for date in self._expected:
            self.audit_night(date, newest=False)

    def _get(self, path: str) -> requests.Response:
        return self._http.get(f"{self._api}/{path}", headers={"Accept": _ACCEPT}, timeout=60)

    def _digest(self, image: str, tag: str) -> str | None:
        return self._get(f"{image}/manifests/{tag}").headers.get("Docker-Content-Digest")

    def _read_identity(self, image: str, digest: str) -> str:
        """Fetches all of the image, which must be whole."""
        if digest not in self._identities:
            manifest = self._get(f"{image}/manifests/{digest}").json()
            for part in (manifest["config"], *manifest["layers"]):
                blob = self._get(f"{image}/blobs/{part['digest']}").content
                if f"sha256:{hashlib.sha256(blob).hexdigest()}" != part["digest"]:
                    raise Broken(f"lost image: {image}@{digest} lacks {part['digest']}")
            with tarfile.open(fileobj=io.BytesIO(blob)) as top_layer:
                file = top_layer.extractfile("identity")
                self._identities[digest] = file.read().decode() if file else ""
        return self._identities[digest]
