"""Copies of contexts and check files, so that a `git pull` during the night changes nothing that a key stands for."""

from pathlib import Path

from nightly.plan.tree import Tree
from nightly.support.once import Once


class Snapshots:
    """Keeps one copy of each tree in a scratch folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._copies: Once[Path] = Once()  # a tree that has changed stays changed, so the error is shared too

    def of(self, tree: Tree) -> Path:
        """The folder that holds the tree's files as they were hashed."""
        return self._copies(tree.hash, lambda: tree.copy_to(self.folder / tree.hash))
