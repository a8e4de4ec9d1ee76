"""Reads an image's own files: its contexts, and what its Dockerfile takes from outside."""

import functools
import hashlib
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nightly.config import shipped
from nightly.config.model import BuildSettings, Image
from nightly.config.project import Project
from nightly.config.validate import is_context_name
from nightly.config.yamlfile import Address
from nightly.plan import changes, copies, each_source
from nightly.plan.dockerfile import Analysis, CacheMount, analyse
from nightly.plan.tree import Tree
from nightly.support.errors import NightlyError, nearest
from nightly.support.reference import Reference
from nightly.support.text import fingerprint

# Docker Hub has only its official images under such names. These are the systems, languages and servers among them.
_NAMES = """
almalinux alpine amazoncorretto amazonlinux archlinux bash buildpack-deps busybox caddy cassandra centos cirros
clickhouse clojure composer consul couchdb dart debian docker drupal eclipse-mosquitto eclipse-temurin elasticsearch
elixir erlang fedora flink fluentd gcc golang gradle groovy haproxy haskell haxe hello-world httpd ibmjava influxdb
jetty jruby julia kibana kong logstash mariadb maven memcached mongo mono mysql nats neo4j nextcloud nginx node openjdk
oraclelinux perl photon php postgres pypy python r-base rabbitmq redis registry rockylinux ros ruby rust sapmachine solr
spark swift telegraf tomcat traefik ubuntu varnish vault wordpress zookeeper
"""
OFFICIAL_IMAGES = frozenset(_NAMES.split())


class ImageMistake(Exception):
    """An image's settings do not fit its files. The address starts at the image."""

    def __init__(self, address: Address, message: str) -> None:
        self.address, self.message = address, message


def native_platform() -> str:
    """Linux on the processor type of this machine."""
    machine = platform.machine().lower()
    return "linux/" + {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)


@dataclass(frozen=True)
class Recipe:
    """All of a build that does not depend on the lock."""

    image: Image  # with the target that goes with `dockerfile`
    path: str  # of the Dockerfile
    dockerfile: bytes
    is_edited: bool  # `dockerfile` differs from the file
    tree: Tree
    folders: Mapping[str, Tree]
    analyses: Mapping[str, Analysis]  # by platform
    bases: Mapping[str, str]  # context name to reference
    repeats_for_sources: bool  # see `each_source`
    file_hashes: dict[str, dict[str, str]]  # by the names of `fingerprints`
    shipped: str | None  # a hash of what came with nightly, if the Dockerfile did
    warnings: list[str]

    @property
    def platforms(self) -> tuple[str, ...]:
        """The platforms to build for, sorted."""
        return tuple(self.analyses)

    def takes(self, context: str) -> bool:
        """Says whether the stages that are built use a named context."""
        return any(context in analysis.outside for analysis in self.analyses.values())

    @property
    def cache_mounts(self) -> dict[str, dict[str, CacheMount]]:
        """For each platform, those of the image's `caches` that its stages mount."""
        return {
            on: {cache: analysis.mounts[cache] for cache in self.image.caches if cache in analysis.mounts}
            for on, analysis in self.analyses.items()
        }

    def fingerprints(self, settings: BuildSettings) -> dict[str, str]:
        """Gives a hash of each part, under the name by which a change in it is reported."""
        parts: dict[str, object] = {
            "Dockerfile": hashlib.sha256(self.dockerfile).hexdigest(),
            "context files": self.tree.hash,
            "target": self.image.target,
            "platforms": self.platforms,
            "labels": self.image.labels,
            "source list": sorted(self.image.sources),
            "attestations": [settings.provenance, settings.sbom],
        }
        parts |= {f"arg {name}": value for name, value in self.image.args.items()}
        parts |= {f"context {name}": tree.hash for name, tree in self.folders.items()}
        return {name: fingerprint(value, 24) for name, value in parts.items()}


class RecipeReader:
    """Reads each file once, so that all the plans of a run see the same working tree."""

    def __init__(self, project: Project, state: Path) -> None:
        self._config = project.config
        self._shipped_files = [file.read_text() for file in project.files if shipped.contains(file)]
        self._file_hashes = functools.cache(changes.file_hashes)
        self._warnings = functools.cache(lambda tree: list(copies.warnings(tree)))
        self._scan = functools.cache(lambda root, ignore: Tree.scan(Path(root), Path(ignore), state))
        self._read = functools.cache(lambda path: Path(path).read_bytes())
        self._in_engine = functools.cache(_in_engine)

    def tree(self, root: str, address: Address, ignore: str | None = None) -> Tree:
        """Gives the files of a folder, less those that its .dockerignore, or else `ignore`, hides."""
        try:
            return self._scan(root, ignore or f"{root}/.dockerignore")
        except OSError as error:
            raise _unreadable(address, error) from None

    def _folder(self, context: str, folder: str) -> Tree:
        if Path(folder).is_file():
            raise ImageMistake(("contexts", context), f"{folder} is a file; name the folder that holds it")
        return self.tree(folder, ("contexts", context))

    def recipe(self, name: str, image: Image) -> Recipe:
        """Reads the files of an image whose templates are filled in."""
        path = image.dockerfile or f"{image.context}/Dockerfile"
        own_ignore = f"{path}.dockerignore"
        tree = self.tree(image.context, ("context",), own_ignore if Path(own_ignore).exists() else None)
        folders = {context: self._folder(context, folder) for context, folder in image.contexts.items()}
        try:
            content = self._read(path)
        except OSError as error:
            raise _unreadable(("dockerfile",), error) from None
        text = content.decode("utf-8-sig", errors="surrogateescape")
        analyses = self._analyse(path, each_source.expanded(text, image.sources), image)
        first = next(iter(analyses.values()))
        is_edited = first.dockerfile != text
        outside = dict.fromkeys(context for analysis in analyses.values() for context in analysis.outside)
        # A redirect is for an image that some cell's Dockerfile names. The other cells need not lock it.
        bases = {key: reference for key, reference in image.bases.items() if is_context_name(key) or key in outside}
        for reference in outside:
            if reference not in _contexts(image):
                self._check_direct_image(reference, name, image, path, first)
                bases[reference] = reference
        return Recipe(
            image=image.model_copy(update={"target": first.target}),
            path=path,
            dockerfile=first.dockerfile.encode(errors="surrogateescape") if is_edited else content,
            is_edited=is_edited,
            tree=tree,
            folders=folders,
            analyses=analyses,
            bases={key: self._pulled_through(reference) for key, reference in bases.items()},
            repeats_for_sources=each_source.is_used(text),
            file_hashes=self._hashes_by_context(tree, folders),
            shipped=fingerprint([self._shipped_files, tree.hash], 12) if shipped.contains(Path(path)) else None,
            warnings=self._warnings(tree),
        )

    def _hashes_by_context(self, tree: Tree, folders: Mapping[str, Tree]) -> dict[str, dict[str, str]]:
        trees = {"context files": tree} | {f"context {name}": folder for name, folder in folders.items()}
        return {name: self._file_hashes(one) for name, one in trees.items()}

    def _pulled_through(self, written: str) -> str:
        reference = Reference.parse(written)
        place = self._config.build.pull_through.get(reference.host)
        if not place:
            return written
        name = f"{place.rstrip('/')}/{reference.repository}:{reference.tag}"
        return f"{name}@{reference.digest}" if reference.digest else name

    def _analyse(self, path: str, text: str, image: Image) -> dict[str, Analysis]:
        analyses = {}
        for on in sorted(set(image.platforms)) or [native_platform()]:
            if not 2 <= len(on.split("/")) <= 3 or not on.replace("/", "").isalnum():
                raise ImageMistake(("platforms",), f"{on!r} is not a platform such as linux/amd64")
            # A pool gives a build to a builder of its own platform. Any other builder is taken to be like this machine.
            builder = on if self._config.build.builders else native_platform()
            try:
                analyses[on] = analyse(text, image.args, image.target, _contexts(image), on, builder, image.caches)
            except ValueError as error:
                raise ImageMistake(("target",), f"in {path}: {error}") from None
            if image.shards:
                _check_shard_stage(path, text, image, image.shards.target, on, builder, analyses[on])
        if len({analysis.dockerfile for analysis in analyses.values()}) > 1:
            message = f"in {path}, a stage that only some platforms use is named like an image; rename it"
            raise ImageMistake(("platforms",), message)
        for cache in image.caches:
            if not any(cache in analysis.all_mount_ids for analysis in analyses.values()):
                raise ImageMistake(("caches",), f"{path} has no RUN --mount=type=cache,id={cache}")
        return analyses

    def _check_direct_image(self, reference: str, name: str, image: Image, path: str, analysis: Analysis) -> None:
        """Refuses a name that would be looked up in a registry, though it was hardly meant as an image."""
        if reference != name and (reference in self._config.images or reference in self._config.sources):
            key = "needs" if reference in self._config.images else "sources"
            raise ImageMistake((key,), f"{path} uses {reference}; list it under `{key}`")
        is_bare = reference in analysis.only_copied and is_context_name(reference)
        if is_bare and reference not in OFFICIAL_IMAGES and not self._in_engine(reference):
            meant = nearest(reference, {*analysis.stage_names, *_contexts(image)})
            problem = f"{path} takes files from {reference!r}, which is no stage, context or well-known image"
            guess = f"; did you mean {meant!r}?" if meant else "."
            mend = f"For a folder, add `contexts: {{{reference}: PATH}}`; for an image, `bases: {{{reference}: IMAGE}}`"
            raise ImageMistake(("contexts",), f"{problem}{guess} {mend}")
        try:
            Reference.parse(reference)
        except ValueError as error:
            raise ImageMistake(("args",), f"in {path}: {error}") from None


def _check_shard_stage(path: str, text: str, image: Image, target: str, on: str, builder: str, whole: Analysis) -> None:
    """A shard gets the contexts and the cache mounts of the build proper, and no others."""
    try:
        shard = analyse(text, image.args, target, _contexts(image), on, builder, image.caches)
    except ValueError as error:
        raise ImageMistake(("shards", "target"), f"in {path}: {error}") from None
    if extra := sorted(set(shard.outside) - set(whole.outside)):
        raise ImageMistake(("shards", "target"), f"{target} uses {extra[0]}, which the image's own stages do not")
    if image.caches and not set(image.caches) & shard.mounts.keys() & whole.mounts.keys():
        raise ImageMistake(
            ("shards", "target"), f"{target} mounts none of the image's `caches`, so it would save nothing"
        )


def _contexts(image: Image) -> tuple[str, ...]:
    return *image.bases, *image.contexts, *image.sources, *image.needs


def _in_engine(reference: str) -> bool:
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    try:
        return bool(Reference.parse(reference) and EngineImages().id_of(reference))
    except (NightlyError, ValueError):
        return False


def _unreadable(address: Address, error: OSError) -> ImageMistake:
    hint = "a path starts from the file that holds it"
    return ImageMistake(address, f"cannot read {error.filename}: {error.strerror} ({hint})")
