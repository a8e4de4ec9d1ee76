"""Git, the package index and base digests to a lock, and a lock to source trees."""
