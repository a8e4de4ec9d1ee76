import codecs
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config import yamlfile
from nightly.support.errors import UsageError

CLEAN = "name: café\nlist:\n  - 3.10\nrun: |\n  one\n  two\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "f.yml"

    def read(content, problems=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return yamlfile.read(path, [] if problems is None else problems)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        codecs.BOM_UTF16_BE + CLEAN.replace("\n", "\r\n").encode("utf-16-be"),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", " \t\n")),
        CLEAN.replace(" ", "\xa0"),
        f"---\n{CLEAN}",
        f"# note\n---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
    ],
    ids=range(14),
)
def test_files_as_people_save_them(read, saved):
    assert read(saved).plain() == {"name": "café", "list": ["3.10"], "run": "one\ntwo\n"}


@pytest.mark.parametrize("text", ["3.10", "0123456", "12e4567", "no", "true", "0x1F", "1_000", "2026-01-01", "1:30"])
def test_a_scalar_keeps_its_text(read, text):
    assert read(f"{text}: {text}").plain() == {text: text}


def test_only_a_bare_null_is_null(read):
    assert read("[~, null, 'null', '', !!str null]").plain() == [None, None, "null", "", "null"]


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(read):
    tree = read("a: &a {x: a, y: a}\nb: &b {y: b, z: b, w: b}\nc:\n  x: c\n  <<: [*a, *b]\n  w: c\n")
    assert tree.plain()["c"] == {"x": "c", "y": "a", "z": "b", "w": "c"}


def test_an_anchor_may_be_defined_again(read):
    assert read("[&a 1, *a, &a [2], *a]").plain() == ["1", "1", ["2"], ["2"]]


def test_duplicate_keys_are_all_reported(read):
    problems = []
    read("a: 1\nb:\n  c: 1\n  c: 2\na: 2\n", problems)
    assert [problem.partition("f.yml:")[2] for problem in problems] == [
        "4: duplicate key 'c', first on line 3",
        "5: duplicate key 'a', first on line 1",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n\tb: 1\nc:\n\td: 1\n", r"f.yml:2: .*no tab.*\n.*f.yml:4: .*no tab"),
        ("a: 1\nb: [${{ date }}]\n", r"f.yml:2: .*put quotes round"),
        ("```yaml\na: 1\n```\n", r"f.yml:1: remove the Markdown fence"),
        ("a: 1\n---\nb: 2\n", r"f.yml:3: a second YAML document"),
        ("a: 1\nb: *c\n", r"f.yml:2: no finished anchor"),
        ("a: &a [*a]\n", r"f.yml:1: no finished anchor"),
        ("a: 1\nb: \x07\n", r"f.yml:2: .*control character"),
        ('a: 1\nb: "C:\\0ld"\n', r"f.yml:2: .*single quotes"),
        ("a: 1\nb: café\n".encode("cp1252"), r"f.yml:2: not UTF-8"),
    ],
)
def test_mistakes_name_their_line(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"#" * (8 * yamlfile.MAX_BYTES), id="size"),
        pytest.param("[" * 200, id="depth"),
        pytest.param("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), id="alias depth"),
        pytest.param(BOMB, id="alias count"),
        pytest.param(f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 1000}]", id="alias text"),
    ],
)
def test_limits_strike_in_little_memory(read, content):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"f.yml:\d+: .*limit"):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


trees = st.recursive(
    st.text("ab é:#-'\"\n", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(trees, trees, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_trees_read_back_and_overlaying_twice_changes_nothing(read, first, second, encoding):
    base, top = (read(json.dumps(tree, indent=1, ensure_ascii=False).encode(encoding)) for tree in (first, second))
    once = yamlfile.overlay(base, top)
    assert yamlfile.overlay(once, top).plain() == once.plain()
    assert (base.plain(), top.plain()) == (first, second)
