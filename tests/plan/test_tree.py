import os

import pytest

from nightly.plan.tree import Ignore, Tree
from nightly.support.errors import NightlyError


def test_modes_and_links_count_but_the_umask_does_not(tmp_path):
    def scan():
        return Tree.scan(tmp_path, tmp_path / ".dockerignore", tmp_path / ".state").hash

    (tmp_path / "a").touch(0o644)
    plain = scan()
    (tmp_path / "a").chmod(0o664)
    assert scan() == plain
    (tmp_path / "a").chmod(0o755)
    executable = scan()
    (tmp_path / "link").symlink_to("a")
    assert len({plain, executable, scan()}) == 3


def test_a_file_that_changes_after_it_was_hashed_is_not_built(tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/a").write_text("1")
    tree = Tree.scan(tmp_path / "context", tmp_path / "none", tmp_path / "state")
    (tmp_path / "context/a").write_text("2")
    with pytest.raises(NightlyError, match="changed while"):
        tree.copy_to(tmp_path / "copy")


@pytest.mark.parametrize(("folder", "file"), [(0o775, 0o664), (0o777, 0o666), (0o2775, 0o664)])
def test_modes_that_a_whole_checkout_has_from_its_machine_change_no_key(tmp_path, folder, file):
    def scan(folder_mode, file_mode):
        for path, mode in ((tmp_path, folder_mode), (tmp_path / "d", folder_mode), (tmp_path / "d/f", file_mode)):
            path.chmod(mode)
        return Tree.scan(tmp_path, tmp_path / "none", tmp_path / "state").hash

    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").touch()
    assert scan(folder, file) == scan(0o755, 0o644)


def test_a_copy_keeps_the_files_times(tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/configure").touch()
    os.utime(tmp_path / "context/configure", (5, 5))
    copy = Tree.scan(tmp_path / "context", tmp_path / "none", tmp_path / "state").copy_to(tmp_path / "copy")
    assert (copy / "configure").stat().st_mtime == 5


def test_an_exception_elsewhere_does_not_open_a_hidden_folder():
    assert not Ignore("dbdata\n*.md\n!README.md\n").may_let_through("dbdata")
    assert Ignore("dbdata\n!dbdata/keep\n").may_let_through("dbdata")
    assert Ignore("dbdata\n!**/*.md\n").may_let_through("dbdata")
