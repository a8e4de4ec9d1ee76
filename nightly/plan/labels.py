"""The labels that say what an image was built from."""

from collections.abc import Mapping

from nightly.config.lock import Hold
from nightly.plan.recipe import Recipe
from nightly.store.record import Inputs
from nightly.support.secrets import redact

_OCI = "org.opencontainers.image."


def hold_labels(held: Mapping[str, Hold]) -> dict[str, str]:
    """Gives the labels that say which sources and bases were held when the image was built, since when and why."""
    return {
        f"nightly.held.{name}.{fact}": value
        for name, hold in held.items()
        for fact, value in (("head", hold.head), ("since", hold.since), ("reason", hold.reason))
        if value
    }


def image_labels(name: str, key: str, inputs: Inputs, recipe: Recipe) -> dict[str, str]:
    """Gives a build's labels. A standard label that the Dockerfile sets is left to it, and `labels` beats both."""
    own = {"nightly.key": key}
    standard = {_OCI + "title": name}
    for source, locked in inputs.sources.items():
        origin = redact(locked.git or f"pypi:{locked.pypi}")
        facts = {"commit": locked.commit, "url": origin, "version": locked.version, "patches": locked.patch_label}
        own |= {f"nightly.source.{source}.{fact}": value for fact, value in facts.items() if value}
        standard.setdefault(_OCI + "revision", locked.commit)
    for context, reference in recipe.bases.items():
        own[f"nightly.base.{context}"] = f"{reference.partition('@')[0]}@{inputs.bases[context]}"
    analysis = recipe.analyses[recipe.platforms[0]]
    if analysis.base in recipe.bases:
        standard[_OCI + "base.name"] = recipe.bases[analysis.base]
        standard[_OCI + "base.digest"] = inputs.bases[analysis.base]
    unset = {label: value for label, value in standard.items() if label not in analysis.labels}
    return own | unset | recipe.image.labels
