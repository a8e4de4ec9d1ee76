"""What is in an image, read from its layers without running it."""
