"""Says in words how the inputs of two builds differ."""

from collections import defaultdict
from collections.abc import Mapping

from nightly.plan.tree import Tree
from nightly.records.record import KeyParts
from nightly.support.text import fingerprint

_MOST_HASHES = 64  # for one context, since every result stores them
_MOST_NAMED = 5


def file_hashes(tree: Tree) -> dict[str, str]:
    """A short hash of each file. In a large context, a folder such as `src/` stands for all that is in it."""
    deepest = max((entry.path.count("/") for entry in tree.entries), default=0)
    for depth in range(deepest + 1, 0, -1):
        groups = defaultdict(list)
        for entry in tree.files:
            parts = entry.path.split("/")
            groups["/".join(parts[:depth]) + "/" * (len(parts) > depth)].append(entry)
        if len(groups) <= _MOST_HASHES:
            return {name: fingerprint(entries, 8) for name, entries in groups.items()}
    return {}


def differences(old: KeyParts, new: KeyParts) -> list[str]:
    """Lists what changed from one build's inputs to another's, a phrase for each change."""
    found, repatched = [], []
    for name, source in new.sources.items():
        earlier = old.sources.get(name, source)
        if earlier.commit != source.commit:
            found.append(f"{name} {earlier.label} → {source.label}")
        elif earlier.content_id != source.content_id:
            repatched.append(f"{name}'s patches or keep-git changed")
    found += repatched
    if moved := [name for name, digest in new.bases.items() if old.bases.get(name) != digest]:
        found.append(f"base moved ({', '.join(moved)})")
    found += _recipe_changes(old, new)
    return found or [f"{name} changed" for name in _changed_keys(old.needs, new.needs)]


def _recipe_changes(old: KeyParts, new: KeyParts) -> list[str]:
    parts = _changed_keys(old.recipe, new.recipe)
    is_upgrade = parts and old.shipped and new.shipped and old.shipped != new.shipped
    changes = ["an upgrade of nightly changed the recipe"] if is_upgrade else []
    for part in parts:
        files = _changed_files(old.files.get(part), new.files.get(part))
        if part == "context files" and "Dockerfile" in parts and len(files) <= 1:
            continue  # the Dockerfile is one of them, as a rule
        more = [f"and {len(files) - _MOST_NAMED} more"] if len(files) > _MOST_NAMED else []
        changes.append(f"{part} changed" + (f" ({', '.join(files[:_MOST_NAMED] + more)})" if files else ""))
    return changes


def _changed_files(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> list[str]:
    """None are named if an earlier release stored no hashes, or if one side has a folder for the other's files."""
    if not (old and new):
        return []
    changed = sorted(_changed_keys(old, new))
    folders = [name for name in changed if name.endswith("/")]
    is_regrouped = any(name != folder and name.startswith(folder) for folder in folders for name in changed)
    return [] if is_regrouped else changed


def _changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]
