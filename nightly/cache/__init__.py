"""Compiler, kernel and layer caches: how they are stored, moved and pruned."""
