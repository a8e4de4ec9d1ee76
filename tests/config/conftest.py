import pytest


@pytest.fixture
def write(tmp_path):
    def write(text, name="nightly.yml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    write("", "tests/test_mine.py")
    return write
