import pytest

from nightly.contents.export import export
from nightly.support.errors import UsageError
from nightly.support.state import State
from tests.helpers.layers import HardLink, Link, layer, listed


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")


@pytest.fixture
def exported(state, tmp_path):
    def run(path, *layers):
        files = export(layers, path, tmp_path / "out", state)
        found = {file.path: (tmp_path / "out" / file.path).read_text() for file in files}
        assert not list(tmp_path.glob("out/.nightly-*"))
        return found

    return run


def test_export_gives_the_folder_as_a_container_sees_it(exported, tmp_path):
    lower = {"w/kept": "1", "w/gone": "1", "w/sub/old": "1", "w/was-folder/a": "1", "w/was-file": "1", "wx/other": "1"}
    upper = {"w/.wh.gone": "", "w/sub/+new": "2", "w/sub/.wh..wh..opq": "", "w/was-folder": "2", "w/was-file/b": "2"}
    upper |= {"build/big": "3", "w/hard": HardLink("build/big"), "w/again": HardLink("build/big"), "w/run.sh": "4"}
    upper |= {"w/twin": HardLink("w/run.sh"), "w/sub/link": Link("/w/kept")}
    assert exported("/w/", layer(lower), layer(upper)) == {
        "kept": "1",
        "sub/link": "1",
        "sub/+new": "2",
        "was-folder": "2",
        "was-file/b": "2",
        "hard": "3",
        "again": "3",
        "run.sh": "4",
        "twin": "4",
    }
    assert (tmp_path / "out/run.sh").stat().st_mode & 0o7777 == 0o755


def test_export_follows_links_inside_the_image(exported):
    image = layer({"wheels": Link("/lib/w"), "lib": Link("usr/lib"), "usr/lib/w/a.whl": "a", "loop": Link("loop")})
    assert exported("/wheels", image) == exported("wheels/a.whl", image) == {"a.whl": "a"}
    with pytest.raises(UsageError, match="too many links"):
        exported("/loop", image)


def test_export_never_reaches_outside_its_folder(exported, tmp_path, caplog):
    (mine := tmp_path / "mine").mkdir()
    (mine / "file").write_text("mine")
    links = {"w/abs": Link(mine / "file"), "w/up": Link("../../mine/file"), "w/d": Link(mine), "w/e": Link(mine)}
    through = {"w/d/file": "theirs", "w/e/.wh.file": "", "w/../../../mine/file": "theirs", "w/.wh...": ""}
    (tmp_path / "out/d").mkdir(parents=True)
    (tmp_path / "out/d/file").symlink_to(mine / "file")
    assert exported("/w", layer(links), layer(through))["d/file"] == "theirs"
    assert (mine / "file").read_text() == "mine"
    assert len(caplog.messages) == 3 and "/w/abs links to" in caplog.messages[0]


def test_a_refused_export_changes_nothing(exported, tmp_path):
    image = layer({"w/a": "new", "w/b": "new", "old/a": "1"})
    for path in ("/absent", "/old", "/w/a/below"):
        with pytest.raises(UsageError, match=f"the image has no {path}"):
            exported(path, image, layer({".wh.old": ""}))
    assert not (tmp_path / "out").exists()
    (tmp_path / "out/b").mkdir(parents=True)
    (tmp_path / "out/a").write_text("mine")
    with pytest.raises(UsageError, match="is in the way"):
        exported("/w", image)
    assert (tmp_path / "out/a").read_text() == "mine"


def test_export_passes_over_layers_that_are_known_to_lack_the_path(exported, state):
    reads = []
    layers = [layer({name: "1"}, reads=reads) for name in ("usr/big", "wheels/a")]
    listed(state, *layers)
    reads.clear()
    assert exported("/wheels", *layers) == {"a": "1"} and reads == ["wheels/a"]
