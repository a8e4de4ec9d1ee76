"""GitPython, set up so that git never prompts, never hangs, and never stores a credential."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nightly.support import process, stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.retry import retrying
from nightly.support.secrets import redact, without_credentials
from nightly.support.text import printable

# Without this, GitPython cannot be imported where there is no git, and a project need not have a git source.
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
import git

_TRANSIENT = re.compile(
    r"could not resolve host|connection (refused|reset|timed out|closed)|timed out|failed to connect|early eof"
    r"|unable to (connect|look up)|remote end hung up|rpc failed|returned error: (408|429|5\d\d)|too slow"
    r"|unexpected disconnect|empty reply|recv failure|gnutls|ssl_(read|connect)|broken pipe|read error",
    re.IGNORECASE,
)
_FINAL = re.compile(r"not our ref|couldn't find remote ref|unadvertised object|authentication failed", re.IGNORECASE)
# Inside a git hook these name the user's repository, which a forced checkout would then overwrite.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "SSH_ASKPASS": "", "SSH_ASKPASS_REQUIRE": "never"}
_SETTINGS = {
    "credential.interactive": "false",
    "core.askPass": "",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "http.lowSpeedLimit": "100",
    "http.lowSpeedTime": "120",
    # One commit must give the same files, whatever this user's git is set to do.
    "core.autocrlf": "false",
    "core.eol": "lf",
    "core.attributesFile": os.devnull,
    "core.hooksPath": os.devnull,
    "submodule.recurse": "false",
    "rerere.enabled": "false",
    "apply.whitespace": "nowarn",
}


class GitFailed(NightlyError):
    """Git has said no, and would say so again. Neither a fault of the network nor a timeout is one."""


class NotGiven(GitFailed):
    """The server gives nothing by that name."""


class NotShallow(GitFailed):
    """The server has only plain files, and so gives a commit only with its history."""


class NeedsAllFiles(NightlyError):
    """A partial clone has left a file out, and the server does not give it later."""


class OtherHash(NightlyError):
    """The upstream names its commits by SHA-256 and the clone by SHA-1, or the other way round."""


_FAILURES = {
    "promisor remote": NeedsAllFiles,
    "mismatched algorithms|object format|pack is corrupted": OtherHash,
    "not our ref|find remote ref|unadvertised object": NotGiven,
    "does not support shallow": NotShallow,
}


class Git(git.Git):
    """Git in one folder, called as in GitPython: `git.fetch("origin", depth=1)`.

    A failed command raises a NightlyError, after retries if the network was at fault. Credentials in `url` travel in
    the environment, for that host alone.
    """

    def __init__(self, folder: Path, url: str = "", timeout: float = 3600) -> None:
        if not shutil.which("git"):
            raise NightlyError("git is not on PATH; install it, or under cron set PATH")
        super().__init__(folder)
        for name in _HOOK_VARIABLES:
            os.environ.pop(name, None)
        self.folder, self.url, self.timeout = folder, without_credentials(url), timeout
        self.partial = False  # whether a fetch may leave files out, for git to get when they are read
        settings = dict(_SETTINGS)
        if self.url != url:
            secret, clean = urlsplit(url), urlsplit(self.url)
            settings[f"url.{secret.scheme}://{secret.netloc}/.insteadOf"] = f"{clean.scheme}://{clean.netloc}/"
        # After any settings that the user passes in the same way.
        first = int(os.environ.get("GIT_CONFIG_COUNT", "0"))
        for index, (key, value) in enumerate(settings.items(), first):
            self.update_environment(**{f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value})
        self.update_environment(GIT_CONFIG_COUNT=str(first + len(settings)), **_NO_PROMPTS)

    def below(self, path: str) -> "Git":
        """Git in a folder below this one, such as a submodule's, with the same credentials."""
        inner = Git(self.folder / path, self.url, self.timeout)
        inner.update_environment(**self.environment())
        return inner

    def execute(self, command: Sequence[str], **options: Any) -> Any:  # type: ignore[override]
        """Runs each command that GitPython has put together, and gives its output."""
        output, said = retrying(lambda: self._run(command, options.get("env")))
        text = os.fsdecode(output).removesuffix("\n")
        if options.get("with_extended_output"):
            return 0, text, said
        return text if options.get("stdout_as_string", True) else output

    def _run(self, command: Sequence[str], env: dict[str, str] | None) -> tuple[bytes, str]:
        stop.check()
        out: list[bytes] = []
        err: list[bytes] = []
        # GitPython's own timeout sees no signal and spares git's grandchildren, so the process is followed here.
        started: Any = super().execute(command, as_process=True, env=env, start_new_session=True, umask=0o022)
        try:
            code = process.follow(started.proc, self.timeout, {started.stdout: out.append, started.stderr: err.append})
        except TimeoutError:
            raise NightlyError(f"git {command[1]} of {self.url} did not finish in {self.timeout:.0f} s") from None
        said = redact(" ".join(printable(b"".join(err).decode(errors="replace")).split()))
        if code == 0:
            return b"".join(out), said
        if _TRANSIENT.search(said) and not _FINAL.search(said):
            raise TransientError(said[-500:])
        if re.search("terminal prompts disabled|unable to get password from user", said):
            said = f"{self.url} does not exist or is private; check the URL, or give git a credential helper"
        kind = next((kind for words, kind in _FAILURES.items() if re.search(words, said)), GitFailed)
        raise kind(said[-500:] or f"git {command[1]} failed")
