"""Writes a project's merged configuration as one file, which loads to the same project."""

import json
from dataclasses import replace
from typing import Any

import yaml

from nightly.config.project import Project
from nightly.config.yamlfile import Address, Node, Unquoted
from nightly.support import secrets


def as_data(project: Project) -> Any:
    """The configuration as mappings, lists and text, with absolute paths and its matrix files read."""
    for hook in project.config.notify:
        secrets.register(hook.url or "")

    def restored(node: Node, address: Address) -> Node:
        if isinstance(node.value, dict):
            return replace(node, value={key: restored(child, (*address, key)) for key, child in node.value.items()})
        if isinstance(node.value, list):
            return replace(node, value=[restored(child, (*address, i)) for i, child in enumerate(node.value)])
        text = project.deferred.get(address, node.value)
        return replace(node, value=text and type(text)(secrets.redact(text)))

    return restored(project.root, ()).plain()


def as_yaml(project: Project) -> str:
    """The same as YAML."""
    return yaml.dump(as_data(project), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    """Keeps the quotes that make `"0"` text in a matrix, and adds none to `0`."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        tag = "tag:yaml.org,2002:str"
        if isinstance(text, Unquoted):
            tag = self.resolve(yaml.ScalarNode, text, (True, False))
        is_quoted_word = not isinstance(text, Unquoted) and _reads_as_json(text)
        return self.represent_scalar(tag, str(text), "|" if "\n" in text else "'" if is_quoted_word else None)


def _reads_as_json(text: str) -> bool:
    """True for numbers such as 1e3, which PyYAML takes for text and GitHub's rules do not."""
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Unquoted, _Dumper.represent_text)
