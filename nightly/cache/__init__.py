"""Compiler, kernel and layer caches.

builds.py decides when a build's caches are restored and saved, and kernels.py holds a check's. Both go through
sync.py, which works out what has to move. transfer.py and mounts.py move it to and from a builder.
"""
