"""Runs git so that it never prompts, never hangs, and never stores a credential."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nightly.support import process, stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.retry import retrying
from nightly.support.secrets import redact, without_credentials
from nightly.support.text import printable

TIMEOUT = 300
CHECKOUT_TIMEOUT = 3600

_TRANSIENT = re.compile(
    r"could not resolve host|connection (refused|reset|timed out|closed)|timed out|failed to connect|early eof"
    r"|unable to (connect|look up)|remote end hung up|rpc failed|returned error: (408|429|5\d\d)|too slow"
    r"|unexpected disconnect|empty reply|recv failure|gnutls|ssl_(read|connect)|broken pipe|read error",
    re.IGNORECASE,
)
_FINAL = re.compile(r"not our ref|couldn't find remote ref|unadvertised object|authentication failed", re.IGNORECASE)
# Inside a git hook these name the user's repository, which a forced checkout would then overwrite.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_SETTINGS = {
    "credential.interactive": "false",
    "core.askPass": "",
    "core.autocrlf": "false",
    "core.hooksPath": os.devnull,
    "gc.auto": "0",
    "maintenance.auto": "false",
    "http.lowSpeedLimit": "100",
    "http.lowSpeedTime": "120",
}


class Git:
    """Git in one folder. A URL's credentials travel in the environment, for that host alone."""

    def __init__(self, folder: Path, url: str = "") -> None:
        for name in _HOOK_VARIABLES:
            os.environ.pop(name, None)
        self.folder = folder
        self.url = without_credentials(url)
        settings = dict(_SETTINGS)
        if self.url != url:
            secret, clean = urlsplit(url), urlsplit(self.url)
            settings[f"url.{secret.scheme}://{secret.netloc}/.insteadOf"] = f"{clean.scheme}://{clean.netloc}/"
        self.env: dict[str, str] = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "SSH_ASKPASS": ""}
        self.env["SSH_ASKPASS_REQUIRE"] = "never"  # and with no terminal either, ssh cannot ask
        first = int(os.environ.get("GIT_CONFIG_COUNT", "0"))
        for index, (key, value) in enumerate(settings.items(), first):
            self.env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        self.env["GIT_CONFIG_COUNT"] = str(first + len(settings))

    @classmethod
    def create(cls, folder: Path, url: str, *options: str) -> "Git":
        folder.mkdir(parents=True, exist_ok=True)
        git = cls(folder, f"file://{url}" if url.startswith("/") else url)  # a plain path ignores --depth
        # Whatever happens to this folder, git must never act on the user's repository round it.
        git.env["GIT_CEILING_DIRECTORIES"] = str(folder.parent)
        git("init", "--quiet", "--template=", *options)
        git("config", "remote.origin.url", git.url)
        return git

    def __call__(self, *arguments: str, timeout: float = TIMEOUT) -> str:
        return self.output(*arguments, timeout=timeout).decode(errors="replace").strip()

    def output(self, *arguments: str, timeout: float = TIMEOUT) -> bytes:
        return retrying(lambda: self._once(arguments, timeout))

    def _once(self, arguments: tuple[str, ...], timeout: float) -> bytes:
        try:
            import git
        except ImportError:
            raise NightlyError("git is not on PATH; install it, or under cron set PATH") from None
        stop.check()
        out: list[bytes] = []
        err: list[bytes] = []
        # GitPython's own timeout spares git's children, so the process is followed here.
        started: Any = git.Git(self.folder).execute(
            ["git", *arguments], as_process=True, env=self.env, start_new_session=True, umask=0o022
        )
        try:
            code = process.follow(started.proc, timeout, {started.stdout: out.append, started.stderr: err.append})
        except TimeoutError:
            raise NightlyError(f"git {arguments[0]} of {self.url} did not finish in {timeout:.0f} s") from None
        if code == 0:
            return b"".join(out)
        said = redact(" ".join(printable(b"".join(err).decode(errors="replace")).split()))[-500:]
        if _TRANSIENT.search(said) and not _FINAL.search(said):
            raise TransientError(said)
        if re.search("terminal prompts disabled|unable to get password from user", said):
            said = f"{self.url} does not exist or is private; check the URL, or give git a credential helper"
        raise NightlyError(said or f"git {arguments[0]} failed")
