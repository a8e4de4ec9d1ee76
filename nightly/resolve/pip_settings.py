"""Reads pip's own configuration, from its files and the environment."""

import configparser
import os
import sys
from pathlib import Path

from pypi_simple import PYPI_SIMPLE_ENDPOINT

from nightly.support.errors import NightlyError


def read() -> dict[str, str]:
    """The settings that `pip download` would have, by their names in pip.conf."""
    parser = configparser.RawConfigParser(strict=False)
    parser.optionxform = _setting_name  # type: ignore[method-assign,assignment]
    try:
        parser.read(_files(), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise NightlyError(f"cannot read pip's configuration: {' '.join(str(error).split())}") from None
    # Later files win, then later sections, and PIP_* variables over all.
    pairs: list[tuple[str, str]] = []
    for section in ("global", "install", "download"):
        if section in parser:
            pairs += parser[section].items()
    pairs += [(_setting_name(name[4:]), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name: value for name, value in pairs if value}


def _setting_name(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--")


def _files() -> list[Path]:
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    if not (named and os.path.exists(named)):
        files += ["~/.pip/pip.conf", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf"]
    return [Path(file).expanduser() for file in (*files, f"{sys.prefix}/pip.conf", named) if file]


def indexes(settings: dict[str, str]) -> list[str]:
    """The indexes that these settings name."""
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        return []
    return [settings.get("index-url", PYPI_SIMPLE_ENDPOINT), *settings.get("extra-index-url", "").split()]
