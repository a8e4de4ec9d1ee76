"""Images and their parts, made without a hub."""
