"""Turns a build into a buildx request: its files on disk, its named contexts and its secrets."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from nightly.build.model import BuiltImage
from nightly.config.lock import LockedSource
from nightly.config.model import BuildSettings, Config, Image
from nightly.engine import buildx
from nightly.engine.images import EngineImages
from nightly.plan.model import BUILD_LABEL, Build
from nightly.plan.tree import Snapshots
from nightly.records.store import Store
from nightly.resolve.checkout import Checkouts
from nightly.support.errors import UsageError
from nightly.support.state import State
from nightly.support.stop import Once
from nightly.support.text import fingerprint

SHARE_SECRET = "nightly-share"


def secret_options(settings: BuildSettings, image: Image) -> list[str]:
    """The values of buildx's --secret for the secrets that an image gets."""
    return [
        buildx.options(id=name, src=secret.file) if secret.file else buildx.options(id=name, env=secret.env or "")
        for name, secret in settings.secrets.items()
        if image.secrets is None or name in image.secrets
    ]


def load_secrets(settings: BuildSettings) -> None:
    """Makes sure that every secret and ssh key exists, and has each secret's value masked."""
    for name, _, paths in (entry.partition("=") for entry in settings.ssh):
        if not paths and not os.environ.get("SSH_AUTH_SOCK"):
            raise UsageError(f"build.ssh: no ssh agent is running; start one, or name a key: {name}=PATH")
        for path in paths.split(","):
            if path and not Path(path).exists():
                raise UsageError(f"build.ssh: there is no {path}")
    for name in settings.secrets:
        settings.read_secret(name)


class BuildInputs:
    """Lays out what builds read: contexts, sources, Dockerfiles and the images that they start from."""

    def __init__(self, config: Config, store: Store, state: State, snapshots: Snapshots) -> None:
        self._config, self._store, self._state, self._snapshots = config, store, state, snapshots
        self._paths: Once[Path] = Once(keep_errors=True)
        self._checkouts = Checkouts(state.sources, config.sources)

    def prepare(self, builds: Iterable[Build]) -> None:
        """Copies the contexts now, and starts fetching the sources."""
        sources: list[tuple[str, LockedSource]] = []
        for build in builds:
            for tree in (build.tree, *build.folders.values()):
                self._snapshots.of(tree)
            sources += build.sources.items()
        self._checkouts.prefetch(sources)

    def _file(self, content: bytes) -> Path:
        def write() -> Path:
            path = self._snapshots.folder / f"file-{fingerprint(content.hex())}" / "Dockerfile"
            path.parent.mkdir()
            path.write_bytes(content)
            return path

        return self._paths(content, write)

    def contexts(self, build: Build, parents: Mapping[str, BuiltImage]) -> dict[str, str]:
        """The build's named contexts but for its sources: its folders, its bases and the images that it needs."""
        folders = {name: str(self._snapshots.of(tree)) for name, tree in build.folders.items()}
        bases = {name: f"docker-image://{self._base(build, name)}" for name in build.bases}
        return folders | bases | self.built(parents)

    def with_sources(self, request: buildx.BuildRequest, build: Build) -> buildx.BuildRequest:
        """Waits until the build's sources are fetched, and returns the request with them as named contexts."""
        sources = {name: str(self._checkouts.folder(name, locked)) for name, locked in build.sources.items()}
        return replace(request, contexts={**sources, **request.contexts})

    def _base(self, build: Build, context: str) -> str:
        """BuildKit finds an image that only the engine has by its name alone."""
        written = build.bases[context]
        if not self._store.in_registry and EngineImages().id_of(written) == build.inputs.bases[context]:
            return written
        return build.pinned_base(context)

    def built(self, images: Mapping[str, BuiltImage]) -> dict[str, str]:
        """Named contexts for images of this project."""
        store = self._store
        contexts = {}
        for name, (digest, own_tag) in images.items():
            # BuildKit finds a local image only by its name.
            local = (
                f"{store.images.name(name)}:{tag}"
                for tag in store.own_tags(own_tag)
                if store.images.digest(name, tag) == digest
            )
            reference = store.images.reference(name, digest) if store.in_registry else next(local, digest)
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
    ) -> buildx.BuildRequest:
        """The buildx request for one platform, as yet without an output or caches."""
        settings = self._config.build
        network = build.image.network or settings.network
        # As a secret the share is in no cache key, where a build argument would be.
        options = [
            *secret_options(settings, build.image),
            buildx.options(id=SHARE_SECRET, src=str(self._file(b"%d\n" % share))),
            buildx.options(id="nightly-limits", src=str(self._file(b"cores %d\nmemory %d\n" % builder.limits))),
        ]
        for cache in build.image.caches:  # so that the tool which fills the mount needs no limit of its own
            size = self._file(b"%d\n" % self._config.cache(cache).max_size)
            options.append(buildx.options(id=f"nightly-max-size-{cache}", src=str(size)))
        flags = [f"--secret={option}" for option in options] + [f"--network={network}"]
        flags += ["--allow=network.host"] if network == "host" else []
        flags += [f"--ssh={agent}" for agent in settings.ssh]
        flags += [f"--target={build.image.target}"] if build.image.target else []
        return buildx.BuildRequest(
            builder=builder,
            platform=platform,
            context=self._snapshots.of(build.tree),
            dockerfile=self._file(build.dockerfile),
            output="type=cacheonly",
            timeout=build.image.timeout,
            contexts=contexts,
            args=build.image.args,
            labels={**build.labels, BUILD_LABEL: own_tag},
            flags=flags,
        )
