"""A configuration and a lock to a graph of builds with keys."""
