from nightly.cli import options as o
from nightly.report import console


@o.command(example="> merged.yml", without=["state", "registry", "no_push", "scope"])
def config(space: o.Space, *, as_json: o.Json = False) -> None:
    """Print the configuration with all that it extends."""
    from nightly.config import dump

    if as_json:
        console.out_json(dump.as_data(space.project))
    else:
        console.out(dump.as_yaml(space.project).removesuffix("\n"))
