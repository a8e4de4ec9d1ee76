"""GitHub Actions' matrix rules."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config import matrix as rules
from nightly.config.matrix import MAX_CELLS
from nightly.config.model import Variant

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
values = st.sampled_from("123")
axes = st.dictionaries(st.sampled_from("abc"), st.lists(values, min_size=1, max_size=3), min_size=1)


def entries(keys):
    return st.lists(st.dictionaries(st.sampled_from(keys), values, min_size=1), max_size=3)


def expand(matrix):
    return rules.expand(Variant(matrix=matrix))


def cells(**matrix):
    found = expand(matrix)
    assert found.errors == []
    return found.cells


def test_last_axis_runs_fastest_and_new_cells_come_last():
    found = cells(include=[{"b": "z"}], b=["x", "y"], a=["1", "2"])
    assert ["".join(cell.values()) for cell in found] == ["x1", "x2", "y1", "y2", "z"]


def test_later_includes_overwrite_added_values_but_never_axes():
    include = [{"cc": "gcc"}, {"os": "b", "CC": "clang"}, {"OS": "A", "lto": "on"}]
    assert cells(os=["a", "b"], include=include) == [{"os": "a", "cc": "gcc", "lto": "on"}, {"os": "b", "cc": "clang"}]


def test_an_include_restores_an_excluded_cell_which_nothing_extends():
    found = cells(os=["a", "b"], exclude=[{"os": "b"}], include=[{"os": "b"}, {"cc": "gcc"}, {"os": "b", "x": "1"}])
    assert found == [{"os": "a", "cc": "gcc"}, {"os": "b"}, {"os": "b", "x": "1"}]


def test_includes_alone_make_a_cell_each_and_duplicates_stay():
    include = [{"a": "1"}, {"b": "2"}, {"a": "1"}]
    assert cells(include=include) == include


@pytest.mark.parametrize(
    ("value", "pattern", "hit"),
    [
        ({"cuda": "12", "os": "u"}, {"cuda": "12"}, True),
        ({"a": {"b": "1", "c": "2"}}, {"A": {"B": "1"}}, True),
        ({"cuda": "12"}, {"cuda": "12", "os": "u"}, False),
        (["1", "2"], ["1"], True),
        (["1", "2"], ["2"], False),
        ("Ubuntu", "UBUNTU", True),
        (None, "", True),
        ("3.10", "3.1", False),
        ({"cuda": "12"}, "12", False),
    ],
)
def test_an_exclude_compares_only_the_leaves_that_it_names(value, pattern, hit):
    found = expand({"x": [value, "other"], "exclude": [{"X": pattern}]})
    assert found.cells == [{"x": value}] * (not hit) + [{"x": "other"}]
    assert found.warnings == ([] if hit else [(("matrix", "exclude", 0), "this exclude matches no cell")])


def test_one_value_stands_for_a_list():
    assert cells(a="1", b=["1", "2"], exclude={"b": "1"}, include={"c": "3"}) == [{"a": "1", "b": "2", "c": "3"}]


@pytest.mark.parametrize(
    ("matrix", "address", "words"),
    [
        ({}, (), "matrix is empty"),
        ({"include": []}, (), "matrix is empty"),
        ({"a": []}, ("a",), "is empty"),
        ({"a": ["1"], "A": ["2"]}, ("A",), "repeats the axis"),
        ({"a": ["1"], "include": [{}]}, ("include", 0), "at least one key"),
        ({"a": ["1"], "exclude": ["1"]}, ("exclude", 0), "must be a mapping"),
        ({"cuda": ["1"], "exclude": [{"cdua": "1"}]}, ("exclude", 0, "cdua"), "did you mean 'cuda'"),
        ({"a": ["1"], "include": [{"b": "1"}], "exclude": [{"b": "1"}]}, ("exclude", 0, "b"), "unknown axis"),
        ({"a": ["1"], "excludes": [{"a": "1"}]}, ("excludes",), "did you mean 'exclude'"),
        ({"a": ["1"], "exclude": [{"a": "1"}]}, ("exclude",), "every cell is excluded"),
        ({axis: list("0123456789") for axis in "abcdefghijkl"}, (), f"limit of {MAX_CELLS:,} cells"),
        ({"a": ["1"], "include": [{f"k{n}": "1" for n in range(5000)}]}, (), "different keys"),
        ({"a": [["1"]] * 5000, "exclude": [{"a": ["1"] * 5000}]}, (), "values to compare"),
    ],
)
def test_mistakes(matrix, address, words):
    [((top, *where), message)] = expand(matrix).errors
    assert top == "matrix"
    where = tuple(where)
    assert where == address
    assert words in message


@seeded
@given(axes, st.data())
def test_agrees_with_the_rules_spelled_out(matrix, data):
    exclude, include = data.draw(entries(list(matrix))), data.draw(entries([*matrix, "x", "y"]))
    product = [dict(zip(matrix, row, strict=True)) for row in itertools.product(*matrix.values())]
    kept = [cell for cell in product if not any(entry.items() <= cell.items() for entry in exclude)]

    def fits(entry, cell):
        return all(cell[key] == value for key, value in entry.items() if key in matrix)

    extended = [cell | {k: v for entry in include if fits(entry, cell) for k, v in entry.items()} for cell in kept]
    added = [entry for entry in include if not any(fits(entry, cell) for cell in kept)]
    found = expand({**matrix, "exclude": exclude, "include": include})
    assert found.cells == extended + added
    assert bool(found.errors) == (not found.cells)


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["a", "A", "b", "include", "exclude"]),
        st.recursive(
            st.none() | values,
            lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
            max_leaves=6,
        ),
    )
)
def test_any_shape_gives_cells_or_errors_and_is_left_unchanged(matrix):
    before = repr(matrix)
    found = expand(matrix)
    assert bool(found.cells) != bool(found.errors)
    assert repr(matrix) == before
