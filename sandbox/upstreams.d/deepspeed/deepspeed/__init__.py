"""A miniature of DeepSpeed."""
