import json
from urllib.parse import parse_qs, urlsplit

import pytest

from nightly.records.documents import RegistryDocuments
from nightly.registry import repository, session
from nightly.registry.repository import DeletionRefused, Repository
from nightly.registry.session import GhcrPackage
from nightly.support.errors import LoginRefused, NightlyError
from sandbox.fakes import httpd
from sandbox.fakes.httpd import Answer


class Packages:
    """GitHub's Packages API, for one package of a user."""

    PATH = "/users/acme/packages/container/ml%2Fapp/versions"

    def __init__(self):
        self.versions = {number: f"sha256:{number:064x}" for number in range(250)}
        self.answers_to_delete = []

    def respond(self, request):
        url = urlsplit(request.path)
        if request.headers["Authorization"] != "Bearer token-of-the-test":
            return Answer.json({"message": "Bad credentials"}, 401)
        if not url.path.startswith(self.PATH):
            return Answer.json({"message": "Not Found"}, 404)
        if request.method == "DELETE":
            if self.answers_to_delete:
                return self.answers_to_delete.pop()
            del self.versions[int(url.path.rpartition("/")[2])]
            return Answer(204)
        page = int(parse_qs(url.query).get("page", [1])[0])
        rest = [{"id": number, "name": name} for number, name in reversed(self.versions.items())][(page - 1) * 100 :]
        answer = Answer.json(rest[:100])
        if rest[100:]:
            answer.headers["Link"] = f'<http://{request.headers["Host"]}{self.PATH}?page={page + 1}>; rel="next"'
        return answer


@pytest.fixture
def packages(monkeypatch):
    api = Packages()
    with httpd.serve(api.respond) as address:
        monkeypatch.setenv("GITHUB_API_URL", f"http://{address}")
        monkeypatch.setenv("GH_TOKEN", "token-of-the-test")
        yield api


@pytest.fixture
def documents(lab, proxy, configure):
    return RegistryDocuments(Repository(f"{lab.registry}/documents"))


def test_ghcr_deletes_through_the_packages_api(packages, pauses):
    package = GhcrPackage("acme/ml/app")
    packages.answers_to_delete = [Answer(403, headers={"Retry-After": "60"}), Answer(502)]
    for number in (249, 3, 120, 3):
        assert package.delete(f"sha256:{number:064x}") is None
    assert set(range(250)) - set(packages.versions) == {3, 120, 249}
    assert pauses[1] > 60


def test_ghcr_refusals_are_explained(packages, monkeypatch):
    digest = packages.versions[7]
    packages.answers_to_delete = [Answer.json({"message": "more than 5000 downloads"}, 400)]
    assert "5000 downloads" in GhcrPackage("acme/ml/app").delete(digest)
    monkeypatch.setenv("GH_TOKEN", "another-token")
    assert "read:packages" in GhcrPackage("acme/ml/app").delete(digest)
    assert len(packages.versions) == 250


def test_a_tag_comes_back_if_its_placeholder_cannot_be_deleted(lab, proxy):
    lab.box.busybox(f"{lab.name}/app:old")
    digest = lab.digest("app", "old")
    proxy.at_random = lambda: 403 if proxy.seen[-1].startswith("DELETE") and proxy.count("^DELETE") == 2 else None
    with pytest.raises(DeletionRefused):
        Repository(f"{lab.registry}/app").untag("old")
    assert lab.digest("app", "old") == digest


@pytest.mark.parametrize("kept", ["auths", "identity token", "credsStore", "DOCKER_AUTH_CONFIG"])
def test_credentials_come_from_wherever_docker_keeps_them(proxy, documents, configure, helper, monkeypatch, kept):
    proxy.auth, proxy.token_uses = "token", 1
    auths = {proxy.address: {"auth": proxy.login}}
    if kept == "auths":
        configure(auths=auths)
    elif kept == "DOCKER_AUTH_CONFIG":
        monkeypatch.setenv(kept, json.dumps({"auths": auths}))
    else:
        answer = {"Username": "<token>" if kept == "identity token" else proxy.user, "Secret": proxy.password}
        helper(f"test \"$(cat)\" = {proxy.address} && echo '{json.dumps(answer)}'")
        configure(credsStore="lab")
    documents.put("a", b"1")
    assert documents.get("a") == b"1"
    documents.delete("a")
    assert documents.get("a") is None


@pytest.mark.filterwarnings("ignore:docker-credential-lab not installed")
@pytest.mark.parametrize(
    ("script", "message"), [(None, "on PATH"), ("echo nonsense", "cannot read"), ("exec sleep 2", "no answer")]
)
def test_a_broken_credential_helper_is_named(proxy, configure, helper, monkeypatch, script, message):
    configure(credsStore="lab")
    if script:
        helper(script)
    if message == "no answer":
        monkeypatch.setattr(session, "HELPER_TIMEOUT", 0.2)
    with pytest.raises(NightlyError, match=message):
        session.find_login(proxy.address)


def test_a_refused_login_is_tried_once(proxy, documents, configure, pauses):
    proxy.auth = "token"
    with pytest.raises(LoginRefused, match="docker login"):  # the token of nobody grants nothing
        documents.repository.check_push_access()
    configure(auths={proxy.address: {"username": proxy.user, "password": "not-the-password"}})
    with pytest.raises(LoginRefused, match="refused the login"):
        documents.put("a", b"1")
    assert (proxy.count("/token"), pauses) == (2, [])


@pytest.mark.parametrize("turn", [1, 2])
def test_no_test_gets_the_session_of_an_earlier_one(turn):
    assert repository._session.cache_info().currsize == 0
    assert Repository("registry.invalid/ml/app") and repository._session.cache_info().currsize == 1
