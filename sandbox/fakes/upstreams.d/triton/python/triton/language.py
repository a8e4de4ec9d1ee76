"""The miniature never runs a kernel, and so needs no language."""
