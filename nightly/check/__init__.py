"""A digest to verdicts: checks and benchmarks, in their lanes."""
