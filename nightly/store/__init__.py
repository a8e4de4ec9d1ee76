"""The memory: images, records and caches, in a registry or on this machine."""
