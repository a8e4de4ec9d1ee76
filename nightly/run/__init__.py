"""Runs a plan: scheduling, builds, checks, tags, and the upkeep of what they leave."""
