"""Says in words how two builds differ."""

from nightly.store.record import Inputs


def differences(old: Inputs, new: Inputs) -> list[str]:
    """Lists what changed from one build's inputs to another's, a phrase for each change."""
    found = [
        f"{name} {old.sources[name].label} → {source.label}"
        for name, source in new.sources.items()
        if name in old.sources and old.sources[name].commit != source.commit
    ]
    found += [
        f"{name}'s patches or keep-git changed"
        for name, source in new.sources.items()
        if (earlier := old.sources.get(name)) and earlier.commit == source.commit
        if earlier.content_id != source.content_id
    ]
    if moved := [name for name, digest in new.bases.items() if old.bases.get(name) != digest]:
        found.append(f"base moved ({', '.join(moved)})")
    parts = [name for name in {**old.recipe, **new.recipe} if old.recipe.get(name) != new.recipe.get(name)]
    if "Dockerfile" in parts:  # it is one of the context's files, as a rule
        parts = [name for name in parts if name != "context files"]
    found += [f"{name} changed" for name in parts]
    return found or [
        f"{name} changed" for name in {**old.needs, **new.needs} if old.needs.get(name) != new.needs.get(name)
    ]
