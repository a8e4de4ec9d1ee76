import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config.lock import LockedSource
from nightly.config.model import Source
from nightly.config.template import Cell, Names, NeedsCell, Template, TemplateError, Unresolved
from tests.helpers import records

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
COMMIT = "0123456" + "f" * 33
SOURCES = {
    "torch": Source.model_validate({"git": "x", "version-file": "v"}),
    "bare": Source(git="x"),
    "gone": Source(git="x"),
}
LOCK = records.lock(sources={"torch": LockedSource(git="x", commit=COMMIT, version="2.5")}, errors={"gone": "no route"})
CELL = Cell("base-1", "base", {"py": "3.10", "image": {"cuda": "12"}, "archs": ["80", "90"], "blank": None})


def render(text, cell=CELL, **variables):
    texts = {name: Template(("vars", name), value) for name, value in variables.items()}
    return Names(SOURCES, texts, LOCK, cell).render(text, ("here",))


def mistakes(text, **variables):
    with pytest.raises(TemplateError) as caught:
        render(text, **variables)
    return caught.value.mistakes


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("date", "26090105"),
        ("cell", "base-1"),
        ("variant", "base"),
        ("matrix.py", "3.10"),
        ("matrix.IMAGE.cuda", "12"),
        ("matrix.archs[1]", "90"),
        ("matrix.blank", ""),
        ("sources.torch.commit", COMMIT),
        ("sources.torch.short", "0123456"),
        ("sources.torch.version", "2.5"),
        ("vars.outer", "py3.10"),
    ],
)
def test_lookups(name, value):
    text = "${{" + name + "}}|${{  " + name + " }}"
    assert render(text, outer="py${{ vars.inner }}", inner="${{ matrix.py }}") == f"{value}|{value}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("${{ dat }}", "did you mean 'date'"),
        ("${{ matrix.image.cdua }}", "did you mean 'matrix.image.cuda'"),
        ("${{ sources.troch.commit }}", "did you mean 'sources.torch.commit'"),
        ("${{ source.torch.short }}", "did you mean 'sources.torch.short'"),
        ("${{ sources.bare.version }}", "give it a version-file"),
        ("${{ sources.torch.__class__ }}", "unknown name"),
        ("${{ matrix.image }}", "several values"),
        ("${{ 1 + 1 }}", "no arithmetic"),
        ("${{ }}", "expected a name or a value"),
        ("${{ date }", "never closed"),
    ],
)
def test_mistakes(text, words):
    [(address, message)] = mistakes(text)
    assert address == ("here",)
    assert words in message


def test_a_broken_var_hides_no_other_mistake():
    found = mistakes("${{ vars.a }} ${{ vars.a }} ${{ cel }}", a="${{ dat }}")
    assert [address for address, _ in found] == [("vars", "a"), ("here",)]


def test_a_cycle_is_spelled_out():
    [(_, message)] = mistakes("${{ vars.a }}", a="${{ vars.b }}", b="${{ vars.a }}")
    assert message == "vars form a cycle: a -> b -> a"


@pytest.mark.parametrize(
    ("levels", "last", "words"), [(30, "x", "characters"), (30, "${{ dat }}", "'date'"), (2000, "", "levels")]
)
def test_vars_that_multiply_are_refused(levels, last, words):
    chain = {f"v{n}": f"${{{{ vars.v{n + 1} }}}}" * 5 for n in range(levels)}
    [(_, message)] = mistakes("${{ vars.v0 }}", **chain, **{f"v{levels}": last})
    assert words in message


def test_what_is_not_known_yet():
    with pytest.raises(NeedsCell):
        render("${{ matrix.py }}", cell=None)
    with pytest.raises(Unresolved, match="no route"):
        render("${{ sources.gone.commit }}")


@seeded
@given(st.text("a ${}\\\n").filter(lambda text: "${{" not in text), st.text() | st.just("${{ date }}\\1"))
def test_text_and_values_pass_through_untouched(around, value):
    cell = Cell("c", "v", {"x": value})
    assert render(around + "|${{ vars.x }}|" + around, cell, x="${{ matrix.x }}") == f"{around}|{value}|{around}"


@seeded
@given(st.lists(st.sampled_from(["${{", "}}", " ", ".", "[0]", "matrix", "vars", "sources", "torch", "py", "date"])))
def test_any_text_is_filled_in_or_refused(pieces):
    try:
        assert "${{" not in render("".join(pieces))
    except TemplateError as error:
        assert {address for address, _ in error.mistakes} == {("here",)}
