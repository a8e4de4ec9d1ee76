import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from nightly.config.schema import schema
from tests.helpers import ROOT

SHIPPED = ROOT / "configurations"
VALIDATOR = Draft202012Validator(json.loads(json.dumps(schema())))


def errors(text):
    return [error.message for error in VALIDATOR.iter_errors(yaml.safe_load(text))]


def test_is_a_schema_with_descriptions():
    Draft202012Validator.check_schema(VALIDATOR.schema)
    for section in (VALIDATOR.schema, VALIDATOR.schema["$defs"]["Image"]):
        assert all(field["description"] for field in section["properties"].values())


def test_shipped_configurations_validate():
    texts = [path.read_text() for path in SHIPPED.glob("*.yml")]
    configurations = [text for text in texts if {"sources", "variants", "images"} & set(yaml.safe_load(text))]
    assert configurations
    assert [errors(text) for text in configurations] == [[]] * len(configurations)


@pytest.mark.parametrize(
    "text",
    [
        "x-anything: [1, {a: b}]",
        "images: {a: {context: ., tags: 3.10, needs: b, args: {A: 1, B: true, C: null}, timeout: 90}}",
        "images: {a: {checks: {c: {run: [sleep, 1], ok-exit-codes: 5, required: 'no'}, d: {run: make}}}}",
        "images: {a: {benchmarks: {b: {threshold: 5%, rounds: '3'}}, checks: null}, b: null}",
        "variants: {a: {matrix: m.yml, drop: include}, b: {matrix: {os: [a], include: [{x: 1}]}}, c: null}",
        "sources: {a: {ref: 1234567, pinned-by: null}, b: {pinned-by: {file: f}}}",
        "build: {builders: [one, {name: two, slots: 2}]}",
        "build: {builders: one, jobs: null}",
        "notify: {url-env: HOOK}",
        "lanes: {gpu: {gpus: [0, 1], cpus: 1.5}}",
    ],
)
def test_accepts_what_users_write(text):
    assert errors(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "imags: {}",
        "images: {a: {contxt: .}}",
        "images: {a: {x-note: 1}}",
        "images: {a: {moving_tags: x}}",
        "images: {a: {tags: {a: b}}}",
        "images: {a: {checks: {c: {rnu: x}}}}",
        "sources: {a: {pinned-by: {sorce: b}}}",
        "variants: {a: {matrix: [1]}}",
        "build: {builders: [{slots: 2}]}",
        "build: {network: bridge}",
        "build: {jobs: 0}",
        "notify: [{ulr: x}]",
    ],
)
def test_refuses_mistakes(text):
    assert len(errors(text)) == 1


def test_the_manual_names_every_key_and_its_examples_validate():
    docs = SHIPPED.parent / "docs"
    in_code = " ".join(re.findall(r"`([^`\n]+)`", (docs / "reference/configuration.md").read_text()))
    sections = [VALIDATOR.schema, *VALIDATOR.schema["$defs"].values()]
    keys = {key for section in sections for key in section.get("anyOf", [section])[-1]["properties"]}
    assert keys - set(re.findall(r"[\w-]+", in_code)) == set()
    examples = re.findall(r"```yaml\n(.*?)```", (docs / "migrating.md").read_text(), re.DOTALL)
    assert [errors(text) for text in examples if "sources:" in text] == [[], []]
