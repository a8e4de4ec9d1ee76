"""How `nightly plan` grows with the number of cells."""

import json
import tempfile
from pathlib import Path

from sandbox import Sandbox, SandboxError
from sandbox.bench import cli
from sandbox.bench.report import verdict
from sandbox.host.process import run


def measure(box: Sandbox, scale: float, rounds: int) -> list[str]:
    base, repo = box.busybox(), box.repo("plan/source")
    repo.commit({"README": "source\n"})
    columns = max(1, round(16 * scale))
    cells = 16 * columns

    def plan(variants: int) -> float:
        """Every cell has a key of its own, which the registry is asked about."""
        image = {
            "context": "context",
            "bases": {"base": base},
            "sources": ["source"],
            "args": {"CELL": "${{ cell }}"},
            "tags": ["${{ cell }}-${{ date }}"],
        }
        config = {
            "registry": f"{box.registry}/plan",
            "sources": {"source": {"git": repo.url}},
            "variants": {f"v{i}": {"matrix": {"a": [*range(16)], "b": [*range(columns)]}} for i in range(variants)},
            "images": {"app": image},
        }
        with tempfile.TemporaryDirectory(dir=box.folder) as name:
            folder = Path(name)
            (folder / "context").mkdir()
            (folder / "context/Dockerfile").write_text("FROM base\nARG CELL\nCOPY --from=source . /$CELL\n")
            command, outputs = cli.command("plan", folder, config), []
            seconds = cli.timed(lambda: outputs.append(run(*command, env=box.env)))
        if (keys := len({entry["key"] for entry in json.loads(outputs[0])["images"]})) != cells * variants:
            raise SandboxError(f"plan found {keys} builds in {cells * variants} cells")
        return seconds

    small, large = cli.medians(lambda: plan(1), lambda: plan(10), rounds=(rounds + 2) // 3)
    return [
        f"`plan`, {cells * 10:,} and {cells:,} cells",
        f"{large:.2f} s and {small:.2f} s",
        f"at most 12x: {verdict(large <= 12 * small)} ({large / small:.1f}x)",
    ]
