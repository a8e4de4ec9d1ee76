"""A build to a digest: builders, their slots, retries and the caches that builds carry."""
