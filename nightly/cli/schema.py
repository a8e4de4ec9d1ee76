"""`nightly schema`."""

from nightly.cli import options as o
from nightly.report import console


def schema(as_json: o.Json = False) -> None:
    """Prints the configuration's JSON Schema, which is JSON with or without --json."""
    from nightly.config.schema import schema as make_schema

    console.out_json(make_schema())
