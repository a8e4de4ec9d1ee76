import json

import pytest

from nightly.config.origin import requirement_of

GIT = {"vcs_info": {"vcs": "git", "commit_id": "1a2b", "requested_revision": "main"}}
WHEEL = "https://ml.example.com/nightly-1-py3-none-any.whl"


@pytest.mark.parametrize(
    ("note", "requirement"),
    [
        ({"url": "https://git.example.com/a/nightly", **GIT}, "git+https://git.example.com/a/nightly@1a2b"),
        ({"url": "ssh://git@git.example.com:22/a.git", **GIT}, "git+ssh://git@git.example.com:22/a.git@1a2b"),
        ({"url": WHEEL, "archive_info": {"hashes": {"sha256": "ab"}}}, f"{WHEEL}#sha256=ab"),
        ({"url": WHEEL, "archive_info": {}}, WHEEL),
        ({}, ""),
        ({"url": "file:///home/a/nightly", "dir_info": {}}, ""),
        ({"url": "file:///home/a/nightly", **GIT}, ""),
        ({"url": "https://git.example.com/all", "subdirectory": "nightly", **GIT}, ""),
        ({"url": "https://token@git.example.com/a", **GIT}, ""),
        ({"url": f"{WHEEL}?token=a", "archive_info": {}}, ""),
        ({"url": 'https://git.example.com/"$(a)', **GIT}, ""),
    ],
)
def test_only_a_plain_address_that_other_machines_reach_is_passed_on(note, requirement):
    assert requirement_of(json.dumps(note)) == requirement
