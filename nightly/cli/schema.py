from nightly.report import console


def schema() -> None:
    from nightly.config.schema import schema as make_schema

    console.out_json(make_schema())
