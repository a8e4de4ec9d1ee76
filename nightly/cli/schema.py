from nightly.cli import options as o
from nightly.report import console


@o.command(example="> nightly.schema.json")
def schema(*, as_json: o.Json = True) -> None:  # a script may give --json to every command
    """Print the configuration's JSON Schema."""
    from nightly.config.schema import schema as make_schema

    console.out_json(make_schema())
