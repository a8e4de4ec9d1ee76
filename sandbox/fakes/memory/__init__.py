"""A registry and an engine in memory, for testing a night's decisions in milliseconds."""
