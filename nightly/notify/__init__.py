"""News for webhooks."""
