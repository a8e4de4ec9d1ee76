"""Deleting a tag on Docker Hub, whose registry API cannot: it goes through the Hub's own API."""

import functools
import json

from nightly.store.credentials import find_login
from nightly.support import secrets, web
from nightly.support.reference import HUB
from nightly.support.retry import retrying

HOST = HUB
API = "https://hub.docker.com/v2"


def delete_tag(repository: str, tag: str) -> str | None:
    """Deletes one tag and keeps its image. Returns the Hub's reason if it refuses, and otherwise None."""

    def delete() -> web.Reply:
        headers = {"Authorization": f"JWT {_token()}"}
        return web.send("DELETE", f"{API}/repositories/{repository}/tags/{tag}/", headers=headers)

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
    if not (login := find_login(HOST)):
        return ""
    reply = web.send("POST", f"{API}/users/login", json={"username": login.username, "password": login.password})
    token: str = json.loads(reply.body).get("token", "") if reply.ok else ""
    secrets.register(token)
    return token
