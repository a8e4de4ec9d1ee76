import io
import zipfile

from nightly.build.reproducible import differing_files
from tests.helpers.layers import tar


def test_differences_are_named_inside_wheels(tmp_path):
    def wheel(content, year):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, text in (("same.py", "same"), ("lib.so", content)):
                archive.writestr(zipfile.ZipInfo(name, (year, 1, 1, 0, 0, 0)), text)
        return data.getvalue()

    first = {"same": b"", "a.whl": wheel("1", 2020), "b.whl": wheel("1", 2020), "file": b"1", "only": b""}
    second = {"a.whl": wheel("2", 2020), "b.whl": wheel("1", 2021), "file": b"2", "same": b""}
    assert differing_files(tar(tmp_path / "1", first), tar(tmp_path / "2", second)) == [
        "/a.whl!lib.so",
        "/b.whl (only in times, order or mode)",
        "/file",
        "/only (in one build only)",
    ]
