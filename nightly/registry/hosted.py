"""Deleting on GHCR and Docker Hub. Their registry APIs cannot, so it goes through their own APIs."""

import functools
import json
import os
from urllib.parse import quote

from nightly.registry.session import find_login
from nightly.support import secrets, web
from nightly.support.reference import HUB
from nightly.support.retry import retrying

GHCR_HOST = "ghcr.io"


class Package:
    """A GHCR repository as GitHub's Packages API knows it."""

    def __init__(self, repository: str) -> None:
        owner, _, name = repository.partition("/")
        self._api = api = os.environ.get("GITHUB_API_URL", "https://api.github.com").rstrip("/")
        path = f"{owner}/packages/container/{quote(name, safe='')}/versions"
        self._candidates = [f"{api}/orgs/{path}", f"{api}/users/{path}"]
        token = os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN")
        self._token = token or getattr(find_login(GHCR_HOST), "password", "")
        secrets.register(self._token)
        self._versions: dict[str, str] = {}  # digest to URL

    @staticmethod
    @functools.cache
    def named(repository: str) -> "Package":
        """Returns the one Package for this repository, so that its versions are listed only once."""
        return Package(repository)

    def _call(self, method: str, url: str) -> web.Reply:
        headers = {"Authorization": f"Bearer {self._token}", "Accept": "application/vnd.github+json"}
        return retrying(lambda: web.send(method, url, headers=headers))

    def _list(self, digest: str) -> web.Reply:
        """Pages through the versions, newest first, until it has met the digest. The token goes to no other host."""
        for url in self._candidates:
            reply = self._call("GET", f"{url}?per_page=100")
            while reply.ok:
                self._versions |= {version["name"]: f"{url}/{version['id']}" for version in json.loads(reply.body)}
                if digest in self._versions or not (reply.next_page and reply.next_page.startswith(self._api + "/")):
                    return reply
                reply = self._call("GET", reply.next_page)
        return reply

    def delete(self, digest: str) -> str | None:
        """Deletes a manifest with its tags. Returns GitHub's reason if it refuses, and otherwise None."""
        if digest not in self._versions and not (listing := self._list(digest)).ok:
            return f"{listing}; set GH_TOKEN to a token with read:packages and delete:packages"
        if url := self._versions.pop(digest, None):
            reply = self._call("DELETE", url)
            if not reply.ok and reply.status != 404:
                return f"{reply}; the token needs delete:packages and admin rights on the package"
        return None


HUB_HOST = HUB
HUB_API = "https://hub.docker.com/v2"


def delete_tag(repository: str, tag: str) -> str | None:
    """Deletes one tag and keeps its image. Returns the Hub's reason if it refuses, and otherwise None."""

    def delete() -> web.Reply:
        headers = {"Authorization": f"JWT {_token()}"}
        return web.send("DELETE", f"{HUB_API}/repositories/{repository}/tags/{tag}/", headers=headers)

    reply = retrying(delete)
    if reply.status == 401:  # the token is good for minutes only
        _token.cache_clear()
        reply = retrying(delete)
    if reply.ok or reply.status == 404:
        return None
    return f"{reply}; run `docker login` with an access token that has the permission to delete"


@functools.cache
def _token() -> str:
    """Exchanges Docker's login for a token of the Hub's API. It is empty if the Hub gives none."""
    if not (login := find_login(HUB_HOST)):
        return ""
    reply = web.send("POST", f"{HUB_API}/users/login", json={"username": login.username, "password": login.password})
    token: str = json.loads(reply.body).get("token", "") if reply.ok else ""
    secrets.register(token)
    return token
