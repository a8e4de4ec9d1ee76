"""Views of a record: terminal, GitHub, HTML and webhooks."""
