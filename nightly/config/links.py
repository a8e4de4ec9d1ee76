"""Web pages of commits, for repositories on GitHub, GitLab and the forges that copy their paths."""

import re

from nightly.config.lock import LockedSource

# So few characters are admitted that a link needs no escaping in Markdown or HTML.
_HOST = r"(?P<host>[a-z0-9][a-z0-9.-]*)"
_PATH = r"(?P<path>[\w.-]+(?:/[\w.-]+?)+)(?:\.git)?/?"
_FORMS = [
    re.compile(form, re.ASCII | re.IGNORECASE)
    for form in (
        rf"(?P<scheme>https?)://(?:[^/\s]*@)?{_HOST}(?P<port>:\d+)?/{_PATH}",
        rf"(?:git\+)?ssh://(?:[^/\s]*@)?{_HOST}(?::\d+)?/{_PATH}",
        rf"(?:[\w.-]+@)?{_HOST}:/?{_PATH}",
    )
]


def commit_url(source: LockedSource) -> str | None:
    pages = _pages(source)
    return f"{pages}/commit/{source.commit}" if pages else None


def compare_url(old: LockedSource, new: LockedSource) -> str | None:
    """None also when nothing moved, or when the two commits lie in different repositories."""
    pages = _pages(new)
    if not pages or pages != _pages(old) or old.commit == new.commit:
        return None
    return f"{pages}/compare/{old.commit}...{new.commit}"


def _pages(source: LockedSource) -> str | None:
    parts = next((found.groupdict() for form in _FORMS if (found := form.fullmatch(source.git or ""))), None)
    if not parts or {".", ".."} & set(parts["path"].split("/")):
        return None
    host = parts["host"].lower()
    site = f"{parts.get('scheme', 'https').lower()}://{host}{parts.get('port') or ''}"
    if "gitlab" in host:
        return f"{site}/{parts['path']}/-"
    # The others keep every repository at OWNER/NAME; a longer path is some other kind of server.
    return f"{site}/{parts['path']}" if parts["path"].count("/") == 1 else None
