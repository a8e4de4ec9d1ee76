"""Follows docs/first-night.md, and then the guides whose examples run in the folder that it leaves."""

import re

import pytest

from tests.helpers.guides import EXAMPLE_REGISTRY, blocks, follow, page, readers_env


@pytest.fixture(scope="module")
def first_night(box, tmp_path_factory):
    """The folder and the reader's variables."""
    home = tmp_path_factory.mktemp("reader")
    # The sandbox has neither Docker Hub nor a network for build steps.
    sandbox = home / "sandbox.yml"
    sandbox.write_text(f"build: {{network: none}}\nimages: {{hello: {{bases: {{busybox: '{box.busybox()}'}}}}}}\n")
    env = readers_env(box.env) | {"NIGHTLY_CONFIG": f"nightly.yml:{sandbox}"}
    text = page("first-night.md").replace(EXAMPLE_REGISTRY, f"{box.registry}/first-night")
    assert set(re.findall(r"--registry ([^/\s]+)/", text)) == {box.registry}
    follow(text, home, env, is_quiet=True)
    return home / "first-night", env


@pytest.mark.smoke
def test_the_first_night(box, first_night):
    assert box.docker("run", "--rm", "--network=none", f"{box.registry}/first-night/hello:lang-fr") == "Salut\n"


# The first shows the status as the first night leaves it, which the second changes.
@pytest.mark.parametrize("name", ["morning.md", "recovery.md", "using-images.md", "shell.md"])
def test_a_guide_that_goes_on_from_there(first_night, name):
    assert blocks(page(name), "sh") and "--registry " not in "".join(one.content for one in blocks(page(name), "sh"))
    follow(page(name), *first_night)
