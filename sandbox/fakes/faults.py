"""A proxy before the real registry that behaves as the hosted ones do on a bad night."""

import base64
import contextlib
import email.utils
import http.client
import json
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self
from urllib.parse import parse_qs, urlsplit

from sandbox.fakes import httpd
from sandbox.fakes.httpd import Answer, Request

# A status; a reset before the registry hears of the request; one after it has acted; or no answer at all.
Fault = int | Literal["reset", "lost", "stall"]

_ROUTE = re.compile(r"/v2/(?P<repository>.+)/(?P<kind>manifests|blobs|tags|referrers)/(?P<name>[^?]*)")
_HOP_BY_HOP = ("connection", "transfer-encoding", "keep-alive")


@dataclass
class Rule:
    """A fault that the next `times` requests matching `pattern` get."""

    pattern: str
    fault: Fault
    times: float
    retry_after: str | None


class FaultyRegistry:
    """A proxy that passes requests on to a real registry. Set its attributes, at any time, to make it misbehave."""

    address: str
    auth: Literal["basic", "token"] | None = None
    token_uses = float("inf")
    """A token expires after this many requests."""
    missing = 404
    """What reading a repository that does not exist yet gives."""
    page: int | None = None
    """The most tags in one answer."""
    immutable: str | None = None
    """A pattern for the tags that cannot be written twice."""
    public: str | None = None
    """A pattern for the repositories that anyone may read."""
    refuses_deletion = False
    tells_digests = True
    clock_ahead = 0.0
    """By how many seconds the `Date` header is ahead of this machine's clock."""
    at_random: Callable[[], Fault | None] | None = None

    def __init__(self, upstream: str) -> None:
        self.upstream = upstream
        self.user, self.password = "robot", secrets.token_hex(8)
        self.rules: list[Rule] = []
        self.seen: list[str] = []
        """Each request as `METHOD PATH`, which is also what rules match."""
        self.tagged: list[tuple[str, str, str]] = []
        """The repository, tag and digest of each manifest that the registry took."""
        self.referrers: dict[str, bytes] = {}
        """What the referrers API answers for a digest. The registry behind has no such API."""
        self.injected = 0
        self._tokens: dict[str, tuple[set[tuple[str, str]], int]] = {}
        self._written: set[str] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._stack, self._closed = contextlib.ExitStack(), threading.Event()
        self.address = self._stack.enter_context(httpd.serve(self._respond))
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._stack.close()

    def fail(self, pattern: str, fault: Fault, times: float = float("inf"), retry_after: str | None = None) -> Rule:
        """Give this fault to requests whose `METHOD PATH` matches the pattern."""
        self.rules.append(Rule(pattern, fault, times, retry_after))
        return self.rules[-1]

    def count(self, pattern: str) -> int:
        """Count the requests so far whose `METHOD PATH` matches the pattern."""
        return sum(bool(re.search(pattern, line)) for line in list(self.seen))

    @property
    def login(self) -> str:
        """The user name and password, encoded as `docker login` stores them."""
        return base64.b64encode(f"{self.user}:{self.password}".encode()).decode()

    def _respond(self, request: Request) -> Answer | None:
        fault, retry_after = self._fault(f"{request.method} {request.path}")
        if isinstance(fault, int):
            text = http.client.responses[fault].encode()
            return Answer(fault, text, {"Retry-After": retry_after} if retry_after else {})
        if fault == "stall":
            self._closed.wait()
        if fault in ("reset", "stall"):
            return None
        answer = self._route(request)
        answer.headers["Date"] = email.utils.formatdate(time.time() + self.clock_ahead, usegmt=True)
        return None if fault == "lost" else answer

    def _route(self, request: Request) -> Answer:
        return self._token(request) if request.path.startswith("/token") else self._registry(request)

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        """Where a subclass answers a logged-in request in the registry's place."""
        return None

    def _fault(self, line: str) -> tuple[Fault | None, str | None]:
        with self._lock:
            self.seen.append(line)
            for rule in self.rules:
                if rule.times > 0 and re.search(rule.pattern, line):
                    rule.times -= 1
                    self.injected += 1
                    return rule.fault, rule.retry_after
            fault = self.at_random() if self.at_random else None
            self.injected += fault is not None
            return fault, "1" if fault == 429 else None

    def _token(self, request: Request) -> Answer:
        """With no login at all, the token grants nothing: real services grant less than asked without a word."""
        form = parse_qs(request.body.decode() or urlsplit(request.path).query)
        offered = form.get("password") or form.get("refresh_token") or request.headers.get_all("Authorization")
        if offered and offered[0] not in (self.password, f"Basic {self.login}"):
            return error_answer(401, "UNAUTHORIZED", "incorrect username or password")
        scopes = [scope.split(":") for scope in " ".join(form.get("scope", [])).split()] if offered else []
        token = secrets.token_hex(16)
        self._tokens[token] = {(scope[1], action) for scope in scopes for action in scope[2].split(",")}, 0
        return Answer.json({"access_token": token} | ({} if request.method == "POST" else {"token": token}))

    def _challenge(self, request: Request, repository: str) -> str:
        if self.auth == "basic":
            return 'Basic realm="sandbox"'
        actions = {"GET": "pull", "HEAD": "pull", "DELETE": "delete"}.get(request.method, "pull,push")
        scope = f',scope="repository:{repository}:{actions}"' if repository else ""
        return f'Bearer realm="http://{self.address}/token",service="sandbox"{scope}'

    def _turned_away(self, request: Request, repository: str) -> Answer | None:
        given, error = request.headers.get("Authorization", ""), ""
        if not self.auth or (self.auth == "basic" and given == f"Basic {self.login}"):
            return None
        if self.public and re.search(self.public, repository) and request.method in ("GET", "HEAD"):
            return None
        with self._lock:
            if (token := given.removeprefix("Bearer ")) in self._tokens:
                grants, uses = self._tokens[token]
                self._tokens[token] = grants, uses + 1
                action = {"GET": "pull", "HEAD": "pull", "DELETE": "delete"}.get(request.method, "push")
                if uses >= self.token_uses:
                    error = ',error="invalid_token"'
                elif repository and (repository, action) not in grants:
                    error = ',error="insufficient_scope"'
                else:
                    return None
        answer = error_answer(401, "UNAUTHORIZED", "authentication required")
        answer.headers["WWW-Authenticate"] = self._challenge(request, repository) + error
        return answer

    def _registry(self, request: Request) -> Answer:
        route = _ROUTE.match(request.path)
        repository, kind, name = route.groups() if route else ("", "", "")
        if refusal := self._turned_away(request, repository) or self._house_rule(request, repository, kind, name):
            return refusal
        reads, writes = request.method in ("GET", "HEAD"), request.method == "PUT"
        if request.method == "DELETE" and self.refuses_deletion:
            return error_answer(405, "UNSUPPORTED", "The operation is unsupported.")
        frozen = writes and kind == "manifests" and ":" not in name and self.immutable
        if frozen and re.search(frozen, name) and name in self._tags(repository):
            return error_answer(412, "PRECONDITION", f"'{repository}:{name}' is configured as immutable")
        if kind == "referrers" and name in self.referrers:
            return Answer(200, self.referrers[name], {"Content-Type": "application/vnd.oci.image.index.v1+json"})
        if kind == "tags" and self.page and (tags := self._tags(repository)):
            return self._page(request, repository, tags, self.page)
        headers = {name: ", ".join(request.headers.get_all(name, [])) for name in request.headers}
        answer = self._forward(request.method, request.path, headers, request.body)
        if writes and answer.status == 201:
            self._written.add(repository)
            if kind == "manifests":
                self.tagged.append((repository, name, answer.headers["Docker-Content-Digest"]))
        hidden = self.missing != 404 and reads and kind in ("manifests", "tags") and repository not in self._written
        if hidden and answer.status == 404 and not self._tags(repository):
            answer = error_answer(self.missing, "DENIED", "requested access to the resource is denied")
            answer.headers["WWW-Authenticate"] = self._challenge(request, repository) + ',error="insufficient_scope"'
        if reads and not self.tells_digests:
            answer.headers.pop("Docker-Content-Digest", None)
        return answer

    def _tags(self, repository: str) -> list[str]:
        return sorted(json.loads(self._forward("GET", f"/v2/{repository}/tags/list", {}, b"").body).get("tags") or [])

    def _page(self, request: Request, repository: str, tags: list[str], size: int) -> Answer:
        last = parse_qs(urlsplit(request.path).query).get("last", [""])[0]
        rest = tags[tags.index(last) + 1 :] if last in tags else [tag for tag in tags if tag > last]
        answer = Answer.json({"name": repository, "tags": rest[:size]})
        if rest[size:]:
            answer.headers["Link"] = f'</v2/{repository}/tags/list?n={size}&last={rest[size - 1]}>; rel="next"'
        return answer

    def _forward(self, method: str, path: str, headers: Mapping[str, str], body: bytes) -> Answer:
        """The Host header goes along, so the registry's redirects lead back here."""
        with contextlib.closing(http.client.HTTPConnection(self.upstream, timeout=60)) as connection:
            kept = {key: value for key, value in headers.items() if key.lower() not in (*_HOP_BY_HOP, "content-length")}
            connection.request(method, path, body or None, kept)
            reply = connection.getresponse()
            told = {key: value for key, value in reply.getheaders() if key.lower() not in _HOP_BY_HOP}
            return Answer(reply.status, reply.read(), told)


def error_answer(status: int, code: str, message: str) -> Answer:
    """Make an error in the form that the distribution specification gives."""
    return Answer.json({"errors": [{"code": code, "message": message}]}, status)


def docker_config(folder: Path, env: Mapping[str, str], settings: Mapping[str, object]) -> dict[str, str]:
    """Write a Docker configuration that still finds the plugins of `env`, and return the variable that selects it."""
    plugins = Path(env.get("DOCKER_CONFIG") or Path.home() / ".docker") / "cli-plugins"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"cliPluginsExtraDirs": [str(plugins)], **settings}))
    return {"DOCKER_CONFIG": str(folder)}
