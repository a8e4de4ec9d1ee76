"""Finds the recipes that come with nightly."""

import stat
from pathlib import Path

import yaml

from nightly.config.model import Config

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, a checkout beside it.
ROOT = (_PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent).resolve()
RECIPES, DOCKERFILES = ROOT / "configurations", ROOT / "dockerfiles"


def recipe(name: str) -> Path:
    """The file of a recipe, if there is one of that name."""
    return RECIPES / f"{name}.yml"


def recipe_names() -> list[str]:
    """The names that `extends` takes. The other files there are matrices, or only extend a recipe."""
    keys = Config.written_keys() - {"extends"}
    return sorted(path.stem for path in RECIPES.glob("*.yml") if keys.intersection(yaml.safe_load(path.read_bytes())))


def mode_of(file: Path) -> int:
    """A shipped file's permissions, as they were before it was installed."""
    return 0o755 if file.stat().st_mode & stat.S_IXUSR else 0o644


def contains(path: Path) -> bool:
    """Whether an absolute path lies in the shipped recipes."""
    return path.is_relative_to(RECIPES) or path.is_relative_to(DOCKERFILES)
