"""Finds the environment variables that templates read as `env.NAME`, and keeps secrets out of them."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nightly.config import syntax
from nightly.config.model import Config
from nightly.config.template import Template
from nightly.config.yamlfile import Address
from nightly.support import secrets

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:ACCESS|API|PRIVATE)_?KEY)(?:_|$)",
    re.IGNORECASE,
)


class Variable(NamedTuple):
    """One use of an environment variable. It is optional where the expression tests it or has a fallback."""

    address: Address
    name: str
    optional: bool


def variables(templates: Iterable[Template]) -> Iterator[Variable]:
    """Yields each use of `env.NAME` in these templates."""
    for address, text in templates:
        for part in syntax.parse(text):
            for found in syntax.within(part):
                if isinstance(found, syntax.Name) and found.steps[0] == "env" and found.steps[1:]:
                    yield Variable(address, ".".join(found.steps[1:]), found.optional)


def is_secret(config: Config, name: str) -> bool:
    """Says whether the configuration uses a variable as a secret, or its name marks it as one."""
    key = config.sign.key if config.sign else None
    return (
        any(secret.env == name for secret in config.build.secrets.values())
        or any(webhook.url_env == name for webhook in config.notify)
        or key == f"env://{name}"
        or bool(_SECRET_NAME.search(name))
    )


def holds_secret(config: Config, value: str) -> bool:
    """Says whether a value has a URL's password in it, or the value of a variable that is a secret."""
    others = (text for name, text in os.environ.items() if is_secret(config, name))
    # A short one, such as `true`, turns up in other values by chance.
    return secrets.redact(value) != value or any(len(text) >= 8 and text in value for text in others)


def refusal(name: str) -> str:
    """Words why a template may not read this variable."""
    return f"env.{name} is a secret, and its value would be stored in the lock; pass it through `build.secrets`"
