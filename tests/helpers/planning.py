"""A planner for a configuration and a Dockerfile."""

import yaml

from nightly.config.load import load
from nightly.plan.planner import Planner


def planner(folder, config, dockerfile="FROM base\n"):
    (folder / "app").mkdir(exist_ok=True)
    (folder / "app/Dockerfile").write_text(dockerfile)
    (folder / "nightly.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    return Planner(load([folder / "nightly.yml"]), folder / "app/.state")
