"""Requests that need Docker's login: to a registry, and to the APIs through which GHCR and Docker Hub delete."""

import base64
import contextlib
import email.utils
import functools
import json
import os
import re
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from nightly.support import secrets, stop, web
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.reference import HUB, is_loopback
from nightly.support.retry import retrying

HELPER_TIMEOUT = 60
GHCR_HOST = "ghcr.io"
HUB_HOST = HUB
HUB_API = "https://hub.docker.com/v2"


class Login(NamedTuple):
    """A user name and password, or an identity token, for one registry."""

    username: str
    password: str
    identity_token: str


def find_login(host: str) -> Login | None:
    """Returns the login that Docker would use for this registry right now, or None if it has none."""
    from docker import auth, errors
    from docker.utils.config import load_general_config

    def look_in(settings: dict[str, Any]) -> Any:
        # The SDK drops an entry with a plain username and password, which Docker accepts.
        written = settings.get("auths") or {}
        auths = {name: parsed or written[name] for name, parsed in auth.parse_auth(written).items()}
        return auth.AuthConfig(settings | {"auths": auths}).resolve_authconfig(host)

    def ask() -> dict[str, str]:
        entry = look_in(json.loads(os.environ.get("DOCKER_AUTH_CONFIG") or "{}")) or look_in(load_general_config())
        return {key.lower(): value for key, value in (entry or {}).items()}

    try:
        entry = stop.result(stop.spawn(ask), HELPER_TIMEOUT)
    except TimeoutError:
        raise NightlyError(f"Docker's credential helper for {host} gave no answer in {HELPER_TIMEOUT} s") from None
    except (errors.DockerException, ValueError, KeyError, AttributeError, TypeError) as error:
        raise NightlyError(
            f"cannot read Docker's credentials for {host}: {error}. A credential helper must be on PATH, under cron too"
        ) from None
    login = Login(entry.get("username") or "", entry.get("password") or "", entry.get("identitytoken") or "")
    secrets.register(login.password)
    secrets.register(login.identity_token)
    return login if any(login) else None


class Session:
    """The connection to one registry host, which logs in when the registry asks for it."""

    def __init__(self, host: str, *, anonymous: bool = False) -> None:
        self.host, self._anonymous = host, anonymous
        scheme = "http" if is_loopback(host) else "https"
        self.root = f"{scheme}://{'registry-1.docker.io' if host == HUB else host}"
        self._authorization: dict[tuple[str, ...], str] = {}  # by scopes
        self._challenges: dict[tuple[str, ...], str] = {}
        self._renewing = threading.Lock()
        self._slots = threading.Semaphore(10)  # for requests at once
        self.no_tidying_until = 0.0  # by time.monotonic()
        self._clock: tuple[datetime, float] | None = None  # the last Date header, and time.monotonic() then

    def request(
        self,
        method: str,
        repository: str,
        path: str,
        body: bytes | web.Upload | None = None,
        headers: dict[str, str] | None = None,
        *,
        stream: bool = False,
        also_reads: str = "",
    ) -> web.Reply:
        """Sends a request once, logging in if need be. `path` is below the repository, or is a whole URL.

        `also_reads` names a second repository that the request needs, as a mount does.
        """
        url = urljoin(f"{self.root}/v2/{repository}/", path)
        scopes: tuple[str, ...] = (f"repository:{repository}:{_actions(method, path)}",)
        if also_reads:
            scopes += (f"repository:{also_reads}:pull",)
        ours = url.startswith(self.root + "/")  # an upload may go to a blob storage, which must not see the login

        def send(authorization: str | None) -> web.Reply:
            sent = dict(headers or {})
            if authorization:
                sent["Authorization"] = authorization
            # An upload can take hours, and must not keep a tag or a record waiting.
            with contextlib.nullcontext() if isinstance(body, web.Upload) else self._slots:
                return web.send(method, url, stream=stream, headers=sent, data=body)

        reply = self._logged_in(send, scopes) if ours else send(None)
        self._note_time(reply)
        if reply.status == 401 and "invalid_token" in reply.headers.get("WWW-Authenticate", ""):
            raise TransientError(f"{self.host} keeps rejecting its own tokens: {reply}")
        return reply

    def _logged_in(self, send: Callable[[str | None], web.Reply], scopes: tuple[str, ...]) -> web.Reply:
        """Sends again with a new login after a 401, or after the 403 with which ECR answers an expired one.

        Only what is said to a brand-new login is a refusal.
        """
        used = self._authorization.get(scopes)
        reply = send(used)
        fresh = False
        while (reply.status == 401 or (reply.status == 403 and used)) and not fresh:
            with self._renewing:
                if reply.status == 401:
                    self._challenges[scopes] = reply.headers.get("WWW-Authenticate", "")
                fresh = self._authorization.get(scopes) == used  # or else another thread has just logged in
                if fresh:
                    self._authorization[scopes] = self._authorize(self._challenges[scopes], scopes)
                if used == self._authorization[scopes]:
                    break
                used = self._authorization[scopes]
            reply = send(used)
        return reply

    def call(self, method: str, repository: str, path: str, headers: dict[str, str] | None = None) -> web.Reply:
        """Sends a request that has no body, and repeats it after transient faults."""
        return retrying(lambda: self.request(method, repository, path, headers=headers))

    def now(self) -> datetime | None:
        """Returns the time on the registry's clock, to about a second, or None if no answer has told it yet."""
        if not self._clock:
            return None
        told, when = self._clock
        return told + timedelta(seconds=time.monotonic() - when)

    def _note_time(self, reply: web.Reply) -> None:
        # An answer from a cache or from the blob storage tells another time than the registry's.
        if reply.url.startswith(self.root + "/") and "Age" not in reply.headers:
            with contextlib.suppress(ValueError):
                told = email.utils.parsedate_to_datetime(reply.headers.get("Date", ""))
                self._clock = told.replace(tzinfo=told.tzinfo or UTC), time.monotonic()

    def _authorize(self, challenge: str, scopes: tuple[str, ...]) -> str:
        """Answers a challenge with the value of an Authorization header."""
        login = None if self._anonymous else find_login(self.host)
        refused = LoginRefused(f"{self.host} refused the login; run `docker login {self.host}`")
        if not challenge.lower().startswith("bearer"):
            if not login:
                raise refused
            return _basic(login)
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.get("realm", "")
        if not (realm.startswith("https://") or (is_loopback(self.host) and is_loopback(urlsplit(realm).netloc))):
            raise NightlyError(f"{self.host} wants the login sent to {realm!r}, which is not HTTPS")
        wanted = [fields.get("scope", scopes[0]), *scopes[1:]]
        query = {"service": fields.get("service", ""), "scope": wanted}
        if login and login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "nightly"}
            reply = web.send("POST", realm, data=query | grant | {"scope": " ".join(wanted)})
        else:
            reply = web.send("GET", realm, params=query, headers={"Authorization": _basic(login)} if login else {})
        if reply.status in (403, 404):  # said of a repository that does not exist yet, too
            return ""
        if not reply.ok:
            raise refused
        try:
            answer = json.loads(reply.body)
            return f"Bearer {answer.get('token') or answer['access_token']}"
        except (ValueError, KeyError, AttributeError):
            raise TransientError(f"{self.host}'s token service gave no token") from None


def _actions(method: str, path: str) -> str:
    if method in ("GET", "HEAD"):
        return "pull"
    return "pull,push,delete" if method == "DELETE" and path.startswith("manifests/") else "pull,push"


def _basic(login: Login) -> str:
    return "Basic " + base64.b64encode(f"{login.username}:{login.password}".encode()).decode()


class GhcrPackage:
    """A GHCR repository as GitHub's Packages API knows it."""

    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._api = os.environ.get("GITHUB_API_URL", "https://api.github.com").rstrip("/")
        token = os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN")
        self._token = token or getattr(find_login(GHCR_HOST), "password", "")
        secrets.register(self._token)
        self._versions: dict[str, str] = {}  # digest to URL

    def _call(self, method: str, url: str) -> web.Reply:
        headers = {"Authorization": f"Bearer {self._token}", "Accept": "application/vnd.github+json"}
        return retrying(lambda: web.send(method, url, headers=headers))

    def _list(self, digest: str) -> web.Reply:
        """Pages through the versions, newest first, until it has met the digest. The token goes to no other host."""
        owner, _, name = self._repository.partition("/")
        for owner_kind in ("orgs", "users"):
            url = f"{self._api}/{owner_kind}/{owner}/packages/container/{quote(name, safe='')}/versions"
            reply = self._call("GET", f"{url}?per_page=100")
            while reply.ok:
                for version in json.loads(reply.body):
                    self._versions[version["name"]] = f"{url}/{version['id']}"
                if digest in self._versions or not (reply.next_page and reply.next_page.startswith(self._api + "/")):
                    return reply
                reply = self._call("GET", reply.next_page)
        return reply

    def delete(self, digest: str) -> str | None:
        """Deletes a manifest with its tags. Returns GitHub's reason if it refuses, and otherwise None."""
        if digest not in self._versions:
            listing = self._list(digest)
            if not listing.ok:
                return f"{listing}; set GH_TOKEN to a token with read:packages and delete:packages"
        if url := self._versions.pop(digest, None):
            reply = self._call("DELETE", url)
            if not reply.ok and reply.status != 404:
                return f"{reply}; the token needs delete:packages and admin rights on the package"
        return None


def delete_hub_tag(repository: str, tag: str) -> str | None:
    """Deletes one tag and keeps its image. Returns the Hub's reason if it refuses, and otherwise None."""

    def delete() -> web.Reply:
        headers = {"Authorization": f"Bearer {_hub_token()}"}
        return web.send("DELETE", f"{HUB_API}/repositories/{repository}/tags/{tag}/", headers=headers)

    reply = retrying(delete)
    if reply.status == 401:  # the token is good for minutes only
        _hub_token.cache_clear()
        reply = retrying(delete)
    if reply.ok or reply.status == 404:
        return None
    return f"{reply}; run `docker login` with an access token that has the permission to delete"


@functools.cache
def _hub_token() -> str:
    """Exchanges Docker's login for a token of the Hub's API. It is empty if the Hub gives none."""
    login = find_login(HUB_HOST)
    if not login:
        return ""
    reply = web.send("POST", f"{HUB_API}/auth/token", json={"identifier": login.username, "secret": login.password})
    token: str = json.loads(reply.body).get("access_token", "") if reply.ok else ""
    secrets.register(token)
    return token
