"""A digest to its public tags."""
