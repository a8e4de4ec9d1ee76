import pytest

from nightly.resolve import upstream
from nightly.support.errors import NightlyError
from sandbox.fakes import githttp, httpd


def test_git_is_retried_while_its_server_stumbles(lab, pauses):
    answers = [httpd.Answer(503), None, httpd.Answer(429)]

    def respond(request):
        return answers.pop() if answers else githttp.respond(lab.up.path.parent, request)

    with httpd.serve(respond) as address, upstream.clone(f"http://{address}/{lab.up.path.name}") as git:
        assert upstream.fetch(git, "HEAD").commit == lab.up.git("rev-parse", "HEAD")
        assert len(pauses) == 3
        with pytest.raises(NightlyError, match="has no branch"):
            upstream.fetch(git, "absent")
        assert len(pauses) == 3


def test_git_never_prompts(tmp_path, monkeypatch, pauses):
    askpass = tmp_path / "askpass"
    askpass.write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    askpass.chmod(0o755)
    (tmp_path / "config").write_text(f"[core]\naskPass = {askpass}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    for name in ("GIT_ASKPASS", "SSH_ASKPASS"):
        monkeypatch.setenv(name, str(askpass))
    with (
        httpd.serve(lambda _: httpd.Answer(401, headers={"WWW-Authenticate": "Basic"})) as address,
        upstream.clone(f"http://{address}/private") as git,
        pytest.raises(NightlyError, match="does not exist or is private"),
    ):
        upstream.fetch(git, "HEAD")
    assert (pauses, (tmp_path / "asked").exists()) == ([], False)


def test_inside_a_git_hook_the_users_repository_is_left_alone(lab, monkeypatch):
    mine = lab.repo("mine")
    monkeypatch.setenv("GIT_DIR", str(mine.path / ".git"))
    with upstream.clone(lab.up.url) as git:
        assert upstream.fetch(git, "HEAD").commit == lab.up.git("rev-parse", "HEAD")
    assert mine.git("remote") == ""
