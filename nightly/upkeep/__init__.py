"""Looking after a project between nights: prune, retention and doctor."""
