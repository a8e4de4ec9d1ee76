"""The web pages of a locked source's commits."""

import re

from nightly.config.lock import LockedSource

# So few characters are admitted that a link needs no escaping in Markdown or HTML.
_HOST = r"(?P<host>[a-z0-9][a-z0-9.-]*)"
_PATH = r"(?P<path>[\w.-]+(?:/[\w.-]+?)+)(?:\.git)?/?"
_GIT_URLS = (
    rf"(?P<scheme>https?)://(?:[^/\s]*@)?{_HOST}(?P<port>:\d+)?/{_PATH}",
    rf"(?:git\+)?ssh://(?:[^/\s]*@)?{_HOST}(?::\d+)?/{_PATH}",
    rf"(?:[\w.-]+@)?{_HOST}:/?{_PATH}",
)


def commit_url(source: LockedSource) -> str | None:
    """The web page of a source's commit, if its git URL shows where that is."""
    pages = _web_pages(source)
    return f"{pages}/commit/{source.upstream_commit}" if pages and source.upstream_commit else None


def compare_url(old: LockedSource, new: LockedSource) -> str | None:
    """The web page of the commits between two. None also when nothing moved, or they lie in different repositories."""
    pages = _web_pages(new)
    start, end = old.upstream_commit, new.upstream_commit
    if not (pages and start and end) or pages != _web_pages(old) or start == end:
        return None
    return f"{pages}/compare/{start}...{end}"


def _web_pages(source: LockedSource) -> str | None:
    url = source.wheel.repository if source.wheel else source.git
    for form in _GIT_URLS:
        if found := re.fullmatch(form, url or "", re.ASCII | re.IGNORECASE):
            break
    if not found or {".", ".."} & set(found["path"].split("/")):
        return None
    parts, host = found.groupdict(), found["host"].lower()
    page = f"{parts.get('scheme', 'https').lower()}://{host}{parts.get('port') or ''}/{found['path']}"
    if "gitlab" in host:
        return f"{page}/-"
    # The others keep every repository at OWNER/NAME; a longer path is some other kind of server.
    return page if found["path"].count("/") == 1 else None
