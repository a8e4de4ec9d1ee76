"""The JSON Schema of a configuration file as it is written, which is looser than the model that it becomes."""

from typing import Any

from nightly.config.load import DEFERRED_CHECK_KEYS
from nightly.config.model import Config

Schema = dict[str, Any]

_NOTES = ("description", "default")
_SCALAR: Schema = {"type": ["string", "number", "boolean"]}
# YAML 1.2, which editors follow, reads these as text.
_BOOLEAN_WORDS = [spell(word) for word in ("yes", "no", "on", "off") for spell in (str.lower, str.title, str.upper)]
# Entries of a list are replaced whole, never merged, so they must be complete.
_LISTED = ("PoolMember", "Webhook", "Patch")
_TEMPLATE: Schema = {"type": "string", "pattern": r"\$\{\{"}


def schema() -> dict[str, Any]:
    """Gives the JSON Schema. Any file may override another, so no key is required and any may be null."""
    model = Config.model_json_schema()
    sections = {name: _section(section, merged=name not in _LISTED) for name, section in model.pop("$defs").items()}
    for name in sections.keys() & {"PoolMember", "Patch"}:  # one text may stand for these
        sections[name] = {"anyOf": [_SCALAR, sections[name]]}
    for name in ("Check", "Benchmark"):
        for key in sections[name]["properties"].keys() & DEFERRED_CHECK_KEYS:
            sections[name]["properties"][key]["anyOf"].append(_TEMPLATE)
    sections["Variant"]["properties"]["matrix"]["anyOf"].append({"type": "string"})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **_section(model, merged=True),
        "title": "nightly configuration",
        "patternProperties": {"^x-": {"description": "Ignored; a place for anchors."}},
        "$defs": sections,
    }


def _section(section: Schema, *, merged: bool) -> Schema:
    properties = {}
    for key, field in section["properties"].items():
        notes = {note: field[note] for note in _NOTES if field.get(note) not in (None, [], {})}
        properties[key] = notes | _either(field, nullable=merged)
    required = {"required": section["required"]} if "required" in section and not merged else {}
    return {"type": "object", "properties": properties, "additionalProperties": False, **required}


def _either(value: Schema, *, nullable: bool) -> Schema:
    forms = []
    for kind in value.get("anyOf", [value]):
        if kind.get("type") != "null":
            forms += _forms(kind)
    return {"anyOf": [*forms, {"type": "null"}] if nullable else forms}


def _forms(value: Schema) -> list[Schema]:
    """The ways to write one kind of value."""
    value = {key: part for key, part in value.items() if key not in (*_NOTES, "title")}
    match value:
        case {"type": "array", "items": items}:
            return [value | {"items": _either(items, nullable=False)}, *_forms(items)]
        case {"type": "object", "additionalProperties": dict(entries)} if entries:
            return [value | {"additionalProperties": _either(entries, nullable=True)}]
        case {"type": "string"} if len(value) == 1:
            return [_SCALAR]  # a scalar keeps its text, whatever else YAML would take it for
        case {"type": "boolean"}:
            return [value, {"enum": _BOOLEAN_WORDS}]
        case {"type": "integer" | "number"}:
            return [value, {"type": "string", "pattern": r"^[0-9]+(\.[0-9]+)?$"}]
    return [value]
