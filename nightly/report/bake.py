"""A plan as a `docker buildx bake` file."""

import json
import re
from collections.abc import Sequence
from typing import Any

from nightly.build.inputs import secret_options
from nightly.config.lock import LockedSource
from nightly.plan.dockerfile import context_name
from nightly.plan.model import Build, Job, Plan
from nightly.records.store import Store
from nightly.support.errors import UsageError


def bake_file(plan: Plan, jobs: Sequence[Job], store: Store) -> dict[str, Any]:
    """The jobs as the JSON that `docker buildx bake` reads."""
    targets: dict[str, dict[str, Any]] = {}
    helpers: dict[str, dict[str, Any]] = {}  # targets that only fetch an sdist or a wheel
    for job in jobs:
        if job.build:
            # Cells that share a build share a target, which gets the tags of all.
            target = targets.setdefault(_name(job.build.name, job.build.key), _target(plan, job.build, store, helpers))
            tags = (f"{store.images.name(job.name)}:{store.public_tag(tag)}" for tag in job.tags + job.moving_tags)
            target["tags"] = list(dict.fromkeys([*target.get("tags", []), *tags]))
    # --push fails on a target that has no tag. Such a one is still built for those that need it.
    wanted = [name for name, target in targets.items() if target["tags"]] or list(targets)
    return {"group": {"default": {"targets": wanted}}, "target": _literal(targets | helpers)}


def _name(image: str, key: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', image)}-{key[:8]}"


def _target(plan: Plan, build: Build, store: Store, helpers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    image, settings = build.image, plan.project.config.build
    contexts = _contexts(plan, build, helpers)
    layers = [reference for platform in build.platforms for reference in store.layer_caches(build.cache_name(platform))]
    attestations = {"provenance": settings.provenance, "sbom": settings.sbom}
    network = image.network or settings.network
    target = {
        "context": image.context,
        "dockerfile": None if build.dockerfile_is_edited else image.dockerfile or "Dockerfile",
        "dockerfile-inline": build.dockerfile.decode(errors="replace") if build.dockerfile_is_edited else None,
        "target": image.target,
        "platforms": list(build.platforms),
        "contexts": {context_name(name): value for name, value in contexts.items()},
        "args": image.args,
        "labels": dict(build.labels),
        "secret": secret_options(settings, build.image),
        "ssh": list(settings.ssh),
        "network": None if network == "default" else network,
        "cache-from": [f"type=registry,ref={reference}" for reference in layers],
        "attest": [f"type={kind},disabled={'false' if wanted else 'true'}" for kind, wanted in attestations.items()],
    }
    return {key: value for key, value in target.items() if value}


def _contexts(plan: Plan, build: Build, helpers: dict[str, dict[str, Any]]) -> dict[str, str]:
    contexts = {name: f"docker-image://{build.pinned_base(name)}" for name in build.bases}
    contexts |= {name: f"target:{_name(name, key)}" for name, key in build.inputs.needs.items()}
    contexts |= {name: _source(plan, name, locked, helpers) for name, locked in build.sources.items()}
    return contexts | dict(build.image.contexts)


def _source(plan: Plan, name: str, source: LockedSource, helpers: dict[str, dict[str, Any]]) -> str:
    if source.content_id != source.commit:
        raise UsageError(
            f"bake cannot apply the patches or keep-git of the source {name}; "
            f"to export without them, set them to null in a second -c file"
        )
    if source.git:
        # BuildKit takes an HTTP URL for git only by its ending.
        url = re.sub(r"(\.git)?/?$", ".git", source.git, count=1) if source.git.startswith("http") else source.git
        return f"{url}#{source.commit}"
    from nightly.resolve.index import Indexes  # its libraries are slow to import

    link = Indexes(plan.project.config.sources[name], source.index).public_link(source)
    if not link:
        raise UsageError(
            f"bake would print the link to {source.file}, which may hold a token; "
            f"give the source {name} an `index` whose links have none"
        )
    helper = _name(f"sdist-{name}", source.commit)
    if source.wheel:
        add = f"ADD --checksum=sha256:{source.commit} {json.dumps([link, f'/{source.file}'])}"
        helpers[helper] = {"dockerfile-inline": f"FROM scratch\n{add}\n"}
    else:
        helpers[helper] = {"context": link, "dockerfile-inline": "FROM scratch\nCOPY * /\n"}
    return f"target:{helper}"


def _literal(value: Any) -> Any:
    """bake reads every string as an HCL template."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", "$${").replace("%{", "%%{") if isinstance(value, str) else value
