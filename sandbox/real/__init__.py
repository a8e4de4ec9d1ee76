"""Runs on real projects and real GPUs. Each has a make target, and CI runs none."""
