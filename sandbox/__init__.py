"""A private Docker engine, registry and git server for the demo, the tests and the benchmark."""

from sandbox.box import Sandbox
from sandbox.host.debian import CACHE
from sandbox.host.process import SandboxError
from sandbox.services.engine import Engine
from sandbox.services.gitserver import Repo

__all__ = ["CACHE", "Engine", "Repo", "Sandbox", "SandboxError"]
