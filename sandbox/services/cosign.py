"""The real cosign with a key pair of its own. It talks to the sandbox's registries and to nothing else."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from sandbox.host import programs
from sandbox.host.process import SandboxError, run


class Cosign:
    """Makes a key pair in `folder`. `env` is the given environment with cosign, COSIGN_KEY and its password."""

    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self._folder = folder
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/cosign").symlink_to(programs.find("cosign"))
        self.env = {name: value for name, value in env.items() if not name.startswith(("COSIGN_", "SIGSTORE_"))}
        self.env |= {"PATH": f"{folder / 'bin'}{os.pathsep}{env['PATH']}", "COSIGN_PASSWORD": "password-of-the-key"}
        run("cosign", "generate-key-pair", env=self.env, cwd=folder)
        self.env["COSIGN_KEY"] = (folder / "cosign.key").read_text()
        # With an empty root of trust, cosign does not fetch Sigstore's.
        root = {"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}
        (folder / "root.json").write_text(json.dumps(root))

    def signatures(self, reference: str) -> int:
        """How many signatures of this key `cosign verify` accepts for an image."""
        options = ("--key=cosign.pub", "--insecure-ignore-tlog", "--trusted-root=root.json")
        try:
            return len(json.loads(run("cosign", "verify", *options, reference, env=self.env, cwd=self._folder)))
        except SandboxError:
            return 0
