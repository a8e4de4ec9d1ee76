"""A private Docker engine, registry and git server for the demo, the tests and the benchmark."""

from sandbox.box import Sandbox
from sandbox.debian import CACHE
from sandbox.engine import Engine
from sandbox.gitserver import Repo
from sandbox.process import SandboxError

__all__ = ["CACHE", "Engine", "Repo", "Sandbox", "SandboxError"]
