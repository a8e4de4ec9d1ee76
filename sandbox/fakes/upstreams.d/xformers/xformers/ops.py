"""A miniature of xFormers, which is pure Python upstream too."""
