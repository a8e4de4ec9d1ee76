"""YAML files to a frozen, typed model; matrices; templates; the lock that templates read."""
