import pytest

from nightly.config.links import commit_url, compare_url
from nightly.config.lock import LockedSource

BEFORE, AFTER = "a" * 40, "b" * 40


@pytest.mark.parametrize(
    ("git", "pages"),
    [
        ("https://github.com/acme/app", "https://github.com/acme/app"),
        ("https://me:secret@github.com/acme/app.git/", "https://github.com/acme/app"),
        ("git@github.com:acme/app.js.git", "https://github.com/acme/app.js"),
        ("ssh://git@gitlab.example:2222/group/sub/app.git", "https://gitlab.example/group/sub/app/-"),
        ("http://gitea.example:3000/acme/app.git", "http://gitea.example:3000/acme/app"),
    ],
)
def test_links(git, pages):
    old, new = LockedSource(git=git, commit=BEFORE), LockedSource(git=git, commit=AFTER)
    assert commit_url(new) == f"{pages}/commit/{AFTER}"
    assert compare_url(old, new) == f"{pages}/compare/{BEFORE}...{AFTER}"
    assert compare_url(new, new) is None


@pytest.mark.parametrize(
    "git",
    [
        None,
        "/srv/git/app",
        "file:///srv/app",
        "git://host.example/acme/app",
        "http://127.0.0.1:8000/app.git",
        "https://host.example/acme/app)[x](y",
        'https://host.example/acme/"><b>',
        "https://host.example/acme/app\n",
        "https://host.example/../app",
    ],
)
def test_no_link(git):
    assert commit_url(LockedSource(git=git, commit=AFTER)) is None


def test_no_comparison_across_repositories():
    old = LockedSource(git="https://github.com/acme/app", commit=BEFORE)
    assert compare_url(old, LockedSource(git="https://github.com/fork/app", commit=AFTER)) is None
