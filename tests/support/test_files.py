import io
import tarfile

import pytest

from nightly.support import files


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    path = tmp_path / "folder" / "file"
    files.write_atomic(path, "old")
    with pytest.raises(KeyError), files.replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyError
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("file", "old")]


def test_an_archive_cannot_reach_outside(tmp_path):
    buffer = io.BytesIO()
    links = {"top/out": "../secret", "top/in": "file", "top/door": ".."}
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in [*links, "top/file", "top/door/planted", "top/../../escaped", f"{tmp_path}/absolute"]:
            member = tarfile.TarInfo(name)
            if name in links:
                member.type, member.linkname = tarfile.SYMTYPE, links[name]
            archive.addfile(member)
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as archive:
        files.unpack(archive, tmp_path / "a" / "b")
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert found == {"a", "a/b", "a/b/file", "a/b/in", "a/b/door", "a/b/door/planted"}
