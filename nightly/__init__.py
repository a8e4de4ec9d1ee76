"""Turns moving upstream git heads into tested, dated container images. The interface is the command line."""
