"""What to do about a broken night."""
