"""Real servers, clusters and tools, each started for one owner."""
