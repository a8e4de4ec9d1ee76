"""Drives Docker: builds through buildx, checks through the SDK."""
