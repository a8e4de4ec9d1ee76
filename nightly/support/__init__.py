"""Helpers that know nothing of nights: errors, processes, retries, files, secrets."""
