"""Makes the plan: fills every image in, and computes its key."""

import functools
import graphlib
import hashlib
import platform
from collections.abc import Mapping
from pathlib import Path

from nightly.config.lock import Lock
from nightly.config.model import Benchmark, Check, Image
from nightly.config.project import Project
from nightly.config.template import Cell, Names, Unresolved
from nightly.config.validate import filled_image
from nightly.config.yamlfile import Address
from nightly.plan import dockerfile
from nightly.plan.model import Build, Job, Plan, PlannedCheck
from nightly.plan.tree import Tree
from nightly.store.record import Inputs, JobId
from nightly.support.errors import UsageError
from nightly.support.reference import Reference
from nightly.support.secrets import redact
from nightly.support.text import fingerprint

KEY_FORMAT = 1


def native_platform() -> str:
    machine = platform.machine().lower()
    return "linux/" + {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)


class _Mistake(Exception):
    def __init__(self, address: Address, message: str) -> None:
        self.address, self.message = address, message


class Planner:
    """Reads each file once, so that all its plans see the same working tree."""

    def __init__(self, project: Project, state: Path) -> None:
        self.project = project
        self._scan = functools.cache(lambda root, ignore: Tree.scan(Path(root), Path(ignore), state))
        self._read = functools.cache(lambda path: Path(path).read_bytes())
        self._offline: Plan | None = None

    def offline(self) -> Plan:
        """A plan from a stand-in lock. It finds what is wrong with the files before the network is asked."""
        self._offline = self._offline or self.plan(self.project.stand_in_lock(), stand_in=True)
        return self._offline

    def plan(self, lock: Lock, stand_in: bool = False) -> Plan:
        plan = Plan(self.project, lock)
        images = self.project.config.images
        order = list(graphlib.TopologicalSorter({name: image.needs for name, image in images.items()}).static_order())
        builds: dict[str, Build] = {}
        mistakes: dict[Address, str] = {}
        for cell in self.project.cells:
            names = self.project.names(lock, cell)
            for name in sorted(self.project.images_of(cell), key=order.index):
                needs = tuple(JobId(cell.name, need) for need in images[name].needs)
                try:
                    job = self._job(plan, cell, name, names, builds, stand_in)
                except Unresolved as error:
                    job = Job(cell, name, needs, error=str(error))
                except _Mistake as mistake:
                    mistakes.setdefault(("images", name, *mistake.address), mistake.message)
                    job = Job(cell, name, needs)
                plan.jobs[job.id] = job
        mistakes |= _colliding_tags(plan)
        if mistakes:
            raise UsageError("\n".join(self.project.locate(address, text) for address, text in mistakes.items()))
        return plan

    def _job(self, plan: Plan, cell: Cell, name: str, names: Names, builds: dict[str, Build], stand_in: bool) -> Job:
        image = self.project.image(name, names)
        # The configuration passed this with stand-ins, so here an upstream's version is the cause.
        for _, message in filled_image(name, image):
            raise Unresolved(message)
        needs = tuple(JobId(cell.name, need) for need in image.needs)
        checks = tuple(
            self._check(kind, key, spec)
            for kind, group in (("checks", image.checks), ("benchmarks", image.benchmarks))
            for key, spec in group.items()
        )
        build = self._build(plan, cell, name, image, stand_in)
        if build:
            build = builds.setdefault(build.key, build)
        return Job(cell, name, needs, build, "", image.tags, image.moving_tags, checks)

    def _tree(self, root: str, ignore: str, address: Address) -> Tree:
        try:
            return self._scan(root, ignore)
        except OSError as error:
            raise _Mistake(address, _unreadable(error)) from None

    def _check(self, kind: str, name: str, spec: Check) -> PlannedCheck:
        files = self._tree(spec.files, f"{spec.files}/.dockerignore", (kind, name, "files")) if spec.files else None
        lane = self.project.config.lanes.get(spec.lane)
        parts: list[object] = [
            kind,
            spec.run,
            spec.env,
            files and files.hash,
            sorted(spec.ok_exit_codes),
            bool(lane and lane.gpus),
        ]
        parts += [spec.timeout, {cache: self.project.config.cache(cache).path for cache in spec.caches}]
        parts += [spec.rounds, spec.threshold] if isinstance(spec, Benchmark) else []
        return PlannedCheck(name, spec, files, fingerprint(parts, 16))

    def _build(self, plan: Plan, cell: Cell, name: str, image: Image, stand_in: bool) -> Build | None:
        path = image.dockerfile or f"{image.context}/Dockerfile"
        own_ignore = f"{path}.dockerignore"
        ignore = own_ignore if Path(own_ignore).exists() else f"{image.context}/.dockerignore"
        tree = self._tree(image.context, ignore, ("context",))
        platforms = tuple(sorted(set(image.platforms))) or (native_platform(),)
        text, found = self._analyse(path, image, platforms)
        outside = [context for needs in found.values() for context in needs.outside]
        references = {**image.bases, **self._implicit_bases(path, name, image, outside)}
        plan.base_references.update(references.values())

        lock = plan.lock
        known = {ref: "sha256:" + fingerprint(ref, 64) for ref in references.values()} if stand_in else lock.bases
        missing = [s for s in image.sources if s not in lock.sources] + [
            r for r in references.values() if r not in known
        ]
        if missing:
            raise Unresolved(lock.errors.get(missing[0], f"the lock lacks {missing[0]}"))
        parents = [parent for need in image.needs if (parent := plan.jobs[JobId(cell.name, need)].build)]
        if len(parents) < len(image.needs):
            return None
        sources = {source: lock.sources[source] for source in image.sources}
        for parent in parents:
            sources |= parent.inputs.sources
        inputs = Inputs(
            sources=sources,
            bases={context: known[reference] for context, reference in references.items()},
            needs={parent.name: parent.key for parent in parents},
            recipe=self._recipe(image, text, tree, platforms),
        )
        commits = {source: sources[source].commit for source in image.sources}
        key = fingerprint([KEY_FORMAT, name, inputs.recipe, commits, inputs.bases, inputs.needs])
        return Build(
            key=key,
            name=name,
            first_cell=cell.name,
            image=image,
            platforms=platforms,
            dockerfile=text,
            tree=tree,
            bases=references,
            sources=tuple(source for source in image.sources if source in outside),
            mounts={on: {c: needs.mounts[c] for c in image.caches if c in needs.mounts} for on, needs in found.items()},
            labels={**_labels(name, key, inputs, references, found[platforms[0]].base), **image.labels},
            inputs=inputs,
        )

    def _analyse(
        self, path: str, image: Image, platforms: tuple[str, ...]
    ) -> tuple[bytes, dict[str, dockerfile.Needs]]:
        contexts = {*image.bases, *image.sources, *image.needs}
        for name in platforms:
            if not 2 <= len(name.split("/")) <= 3 or not name.replace("/", "").isalnum():
                raise _Mistake(("platforms",), f"{name!r} is not a platform such as linux/amd64")
        try:
            content = self._read(path)
            text = content.decode("utf-8-sig", errors="replace")
            found = {on: dockerfile.analyse(text, image.args, image.target, contexts, on) for on in platforms}
        except OSError as error:
            raise _Mistake(("dockerfile",), _unreadable(error)) from None
        except ValueError as error:
            raise _Mistake(("target",), f"in {path}: {error}") from None
        for cache in image.caches:
            if not any(cache in needs.all_mount_ids for needs in found.values()):
                raise _Mistake(("caches",), f"{path} has no RUN --mount=type=cache,id={cache}")
        return content, found

    def _implicit_bases(self, path: str, name: str, image: Image, outside: list[str]) -> dict[str, str]:
        config = self.project.config
        implicit = {ref: ref for ref in outside if ref not in (*image.bases, *image.sources, *image.needs)}
        for reference in implicit:
            if reference != name and (reference in config.images or reference in config.sources):
                key = "needs" if reference in config.images else "sources"
                raise _Mistake((key,), f"{path} uses {reference}; list it under `{key}`")
            try:
                Reference.parse(reference)
            except ValueError as error:
                raise _Mistake(("args",), f"in {path}: {error}") from None
        return implicit

    def _recipe(self, image: Image, text: bytes, tree: Tree, platforms: tuple[str, ...]) -> dict[str, str]:
        settings = self.project.config.build
        parts: dict[str, object] = {
            "Dockerfile": hashlib.sha256(text).hexdigest(),
            "context files": tree.hash,
            "target": image.target,
            "platforms": platforms,
            "labels": image.labels,
            "source list": sorted(image.sources),
            "attestations": [settings.provenance, settings.sbom],
        }
        parts |= {f"arg {name}": value for name, value in image.args.items()}
        return {name: fingerprint(value, 24) for name, value in parts.items()}


def _unreadable(error: OSError) -> str:
    return f"cannot read {error.filename}: {error.strerror} (a path starts from the file that holds it)"


def _labels(name: str, key: str, inputs: Inputs, references: Mapping[str, str], base: str) -> dict[str, str]:
    oci = "org.opencontainers.image."
    labels = {"nightly.key": key, oci + "title": name}
    for source, locked in inputs.sources.items():
        origin = redact(locked.git or f"pypi:{locked.pypi}")
        labels |= {f"nightly.source.{source}.commit": locked.commit, f"nightly.source.{source}.url": origin}
        labels |= {f"nightly.source.{source}.version": locked.version} if locked.version else {}
        labels.setdefault(oci + "revision", locked.commit)
    for context, reference in references.items():
        labels[f"nightly.base.{context}"] = f"{reference.partition('@')[0]}@{inputs.bases[context]}"
    if base in references:
        labels |= {oci + "base.name": references[base], oci + "base.digest": inputs.bases[base]}
    return labels


def _colliding_tags(plan: Plan) -> dict[Address, str]:
    claims: dict[tuple[str, str], tuple[Job, object]] = {}
    collisions: dict[Address, str] = {}
    for job in plan.jobs.values():
        # Cells may share a tag only if they also agree on whether the image passed.
        identity = job.build, [check.definition for check in job.checks]
        for key, tags in (("tags", job.tags), ("moving-tags", job.moving_tags)) if job.build else ():
            for tag in tags:
                first, claimed = claims.setdefault((job.name, tag), (job, identity))
                if claimed != identity:
                    collisions.setdefault(
                        ("images", job.name, key),
                        f"cells {first.cell.name} and {job.cell.name} differ in their build or checks, yet their "
                        f"{job.name} tags collide ({tag}); put ${{{{ cell }}}} or the axis that differs in the tag",
                    )
    return collisions
