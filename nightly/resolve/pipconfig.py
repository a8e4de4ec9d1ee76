"""Reads where pip is set to look for packages, by pip's own order of files, sections and variables."""

import configparser
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pypi_simple import PYPI_SIMPLE_ENDPOINT

from nightly.support.errors import NightlyError


@dataclass(frozen=True)
class PipSettings:
    """The settings that `pip download` would have, by their names in pip.conf."""

    values: dict[str, str]

    @classmethod
    def read(cls) -> "PipSettings":
        """Later files win, `[install]` and `[download]` win over `[global]`, and PIP_* variables over all."""
        parser = configparser.RawConfigParser(strict=False)
        parser.optionxform = _name  # type: ignore[method-assign,assignment]
        try:
            parser.read(_files(), encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            raise NightlyError(f"cannot read pip's configuration: {' '.join(str(error).split())}") from None
        sections = [parser[name].items() for name in ("global", "install", "download") if name in parser]
        variables = [(_name(name[4:]), value) for name, value in os.environ.items() if name.startswith("PIP_")]
        return cls({name: value for pairs in (*sections, variables) for name, value in pairs if value})

    def words(self, name: str) -> list[str]:
        """The values of a setting that takes several."""
        return self.values.get(name, "").split()

    @property
    def indexes(self) -> list[str]:
        """The main index, then the extra ones."""
        if self.values.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            return []
        return [self.values.get("index-url", PYPI_SIMPLE_ENDPOINT), *self.words("extra-index-url")]

    def request_options(self, url: str) -> dict[str, Any]:
        """The certificates and the proxy for this URL, as options of `requests`."""
        parts = urlsplit(url)
        options: dict[str, Any] = {"verify": self._path("cert"), "cert": self._path("client-cert")}
        if {parts.hostname, parts.netloc.rpartition("@")[2]} & set(self.words("trusted-host")):
            options["verify"] = False
        if proxy := self.values.get("proxy"):
            options["proxies"] = {"http": proxy, "https": proxy}
        return options if parts.scheme == "https" else {"proxies": options.get("proxies")}

    def _path(self, name: str) -> str | None:
        path = os.path.expanduser(self.values.get(name, ""))
        if path and not os.path.exists(path):
            raise NightlyError(f"pip's setting `{name}` names {path}, which does not exist")
        return path or None


def _name(key: str) -> str:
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
