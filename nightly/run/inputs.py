"""Turns a build into a buildx request: its files on disk, its named contexts and its secrets."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from nightly.config.model import BuildSettings
from nightly.engine import buildx
from nightly.plan.model import Build
from nightly.plan.tree import Tree
from nightly.resolve.checkout import check_out
from nightly.run.context import Run
from nightly.run.survey import BUILD_LABEL
from nightly.store.images import EngineImages
from nightly.support import secrets, stop
from nightly.support.errors import NightlyError, UsageError
from nightly.support.once import Once
from nightly.support.text import fingerprint

SHARE_SECRET = "nightly-share"


def secret_options(settings: BuildSettings) -> list[str]:
    return [
        buildx.options(id=name, src=secret.file) if secret.file else buildx.options(id=name, env=secret.env or "")
        for name, secret in settings.secrets.items()
    ]


def load_secrets(settings: BuildSettings) -> None:
    """Makes sure that every secret exists, and has its value masked."""
    for name, secret in settings.secrets.items():
        try:
            secrets.register(
                Path(secret.file).read_text(errors="replace") if secret.file else os.environ[secret.env or ""]
            )
        except OSError as error:
            raise UsageError(f"the secret {name}: cannot read {secret.file}: {error.strerror}") from None
        except KeyError:
            raise UsageError(f"the secret {name}: set the environment variable {secret.env}") from None


class BuildInputs:
    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._folder = run, folder
        self._paths: Once[Path] = Once()

    def prepare(self, builds: Iterable[Build]) -> None:
        """Copies the contexts now, and starts fetching the sources."""
        names: set[str] = set()
        for build in builds:
            self.copy_of(build.tree)
            names.update(build.sources)
        for name in names:
            stop.spawn(lambda name=name: self._source(name))  # type: ignore[misc]

    def copy_of(self, tree: Tree) -> Path:
        return self._paths(tree.hash, lambda: tree.copy_to(self._folder / tree.hash))

    def _source(self, name: str) -> Path:
        def fetch() -> Path:
            locked = self._run.plan.lock.sources[name]
            try:
                return check_out(self._run.config.sources[name], locked, self._run.state.sources / name)
            except NightlyError as error:
                raise NightlyError(f"cannot fetch {name} {locked.label}: {error}") from None

        return self._paths(("source", name), fetch)

    def _file(self, content: bytes) -> Path:
        def write() -> Path:
            path = self._folder / f"file-{fingerprint(content.hex())}" / "Dockerfile"
            path.parent.mkdir()
            path.write_bytes(content)
            return path

        return self._paths(content, write)

    def contexts(self, build: Build, parents: Mapping[str, tuple[str, str]]) -> dict[str, str]:
        folders = {name: str(self._source(name)) for name in build.sources}
        bases = {name: f"docker-image://{self._base(build, name)}" for name in build.bases}
        return folders | bases | self.built(parents)

    def _base(self, build: Build, context: str) -> str:
        """BuildKit finds an image that only the engine has by its name alone."""
        written = build.bases[context]
        is_local = not self._run.store.registry and EngineImages().id_of(written) == build.inputs.bases[context]
        return written if is_local else build.pinned_base(context)

    def built(self, images: Mapping[str, tuple[str, str]]) -> dict[str, str]:
        """Contexts for images of this project, each given as its digest and own tag."""
        store = self._run.store
        contexts = {}
        for name, (digest, own_tag) in images.items():
            # BuildKit finds a local image only by its name.
            local = (f"{name}:{tag}" for tag in store.own_tags(own_tag) if store.images.digest(name, tag) == digest)
            reference = store.images.reference(name, digest) if store.registry else next(local, digest)
            contexts[name] = f"docker-image://{reference}"
        return contexts

    def request(
        self,
        build: Build,
        builder: buildx.Builder,
        platform: str,
        contexts: Mapping[str, str],
        own_tag: str,
        share: int,
    ) -> buildx.Request:
        """Without an output or caches."""
        settings = self._run.config.build
        # As a secret the share is in no cache key, where a build argument would be.
        options = [*secret_options(settings), buildx.options(id=SHARE_SECRET, src=str(self._file(b"%d\n" % share)))]
        flags = [f"--secret={option}" for option in options] + [f"--network={settings.network}"]
        flags += ["--allow=network.host"] if settings.network == "host" else []
        flags += [f"--target={build.image.target}"] if build.image.target else []
        return buildx.Request(
            builder=builder,
            platform=platform,
            context=self.copy_of(build.tree),
            dockerfile=self._file(build.dockerfile),
            output="type=cacheonly",
            timeout=build.image.timeout,
            contexts=contexts,
            args=build.image.args,
            labels={**build.labels, BUILD_LABEL: own_tag},
            flags=flags,
        )
