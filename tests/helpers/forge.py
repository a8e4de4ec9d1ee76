"""Git repositories on loopback, for tests of sources that need no engine."""

import contextlib
import os
import subprocess

from nightly.config.lock import Lock
from nightly.config.model import Source
from nightly.resolve.checkout import check_out
from nightly.resolve.lock import with_sources
from nightly.support.clock import now
from sandbox.fakes import githttp, httpd
from sandbox.services.gitserver import Repo


def models(**sources):
    return {name: Source.model_validate(source) for name, source in sources.items()}


def resolved(refs=None, **sources):
    return with_sources(Lock.at(now()), models(**sources), refs or {})


def files_in(folder):
    """What a build would see: each path with its content and whether it can be run, or with its link."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if ".git" in name.parts or str(name) == ".dockerignore":
            continue
        if path.is_symlink():
            found[str(name)] = os.readlink(path)
        else:
            found[str(name)] = path.is_dir() or (path.read_bytes(), bool(path.stat().st_mode & 0o100))
    return found


class Forge:
    """Serves over HTTP. Set `protocol_0` for an old server, or `plain_files` for one that runs no git."""

    def __init__(self, folder):
        self.folder, self.protocol_0, self.plain_files = folder, False, False
        self.checkout = folder / "state/sources/up"
        self.bytes_sent = 0  # by git

    def respond(self, request):
        if not self.plain_files:
            answer = githttp.respond(self.folder / "served", request, self.protocol_0)
            self.bytes_sent += len(answer.body)
            return answer
        name, _, rest = request.path.partition("?")[0].lstrip("/").partition("/")
        file = self.folder / "served" / name / ".git" / rest
        return httpd.Answer(body=file.read_bytes()) if file.is_file() else httpd.Answer(404)

    def repo(self, name, *options):
        made = Repo(self.folder / "served" / name, f"http://{self.address}/{name}")
        made.create(*options)
        return made

    def ours(self, source):
        """Resolves the source, and checks it out where the last call did, from the lock as it is stored."""
        lock = Lock.parse(resolved(up=source).model_dump_json(), "the lock")
        assert not lock.errors, lock.errors
        return files_in(check_out(Source.model_validate(source), lock.sources["up"], self.checkout))

    def cloned(self, url, *options):
        """What `git clone --recursive` gives."""
        into = self.folder / f"clone-{len(list(self.folder.glob('clone-*')))}"
        subprocess.run(["git", "clone", "--quiet", "--recursive", *options, url, into], check=True)
        return files_in(into)


@contextlib.contextmanager
def serve(folder):
    forge = Forge(folder)
    with httpd.serve(forge.respond) as forge.address:
        yield forge
