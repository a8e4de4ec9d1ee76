"""A miniature of Apex."""
