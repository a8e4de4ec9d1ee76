from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.support import text
from nightly.support.reference import TAG
from nightly.support.text import printable

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@seeded
@given(st.text(), st.text())
def test_slugs_are_tags_and_keep_their_parts_apart(first, second):
    assert TAG.fullmatch("x" + text.slug(first, second))
    assert text.slug(first, second) != text.slug(f"{first}-{second}")


@seeded
@given(st.text("a[3m\x1b\x9b\r\x00\n\t"))
def test_printable_text_cannot_drive_a_terminal(raw):
    assert set(text.printable(raw)) <= set("a[3m\n\t" + r"\x1b\x9b\x00")


def test_units():
    assert [text.duration(s) for s in (1.23, 42, 61, 3720, 180_000)] == ["1.2s", "42s", "1m01s", "1h02m", "2d02h"]
    assert [text.size(count) for count in (12, 1500, -2.5e6, 4.2e9)] == ["12 B", "1.5 kB", "-2.5 MB", "4.2 GB"]
    assert text.fingerprint({"a": 1, "b": 2}) == text.fingerprint({"b": 2, "a": 1}) != text.fingerprint({"a": 1})


def test_control_characters_are_shown_as_text():
    assert printable("\x1b]0;title\x07 \u202egnp.exe \x1b[31mred") == r"\x1b]0;title\x07 \u202egnp.exe red"
