import pytest

from nightly.config.load import load
from nightly.support.errors import UsageError
from tests.helpers.extending import TEN_LINES, signature


def test_files_are_laid_in_order_and_each_only_once(write, tmp_path):
    write("vars: {a: base, b: base, c: base}\nimages: {app: {context: app}}", "team/base.yml")
    write("extends: base.yml\nvars: {a: one, b: one}", "team/one.yml")
    write("extends: ./base.yml\nvars: {b: two}", "team/two.yml")
    config = load([write("extends: [team/one.yml, team/two.yml]\nvars: {c: null, d: mine}")]).config
    assert config.vars == {"a": "one", "b": "two", "d": "mine"}
    assert config.images["app"].context == str(tmp_path / "team/app")


@pytest.mark.parametrize(
    ("extends", "said"),
    [
        ("weels", "unknown recipe 'weels'; did you mean 'wheels'?"),
        ("Wheels", "did you mean 'wheels'?"),
        ("team", "written like ./team.yml"),
        ("wheels.yml", "for the shipped recipe, write wheels"),
        ("wheels, no-gpu", "write several as a list"),
        ("wheels no-gpu", "write several as a list"),
        ("{file: a.yml}", "expected a recipe's name or a path"),
        ("", "expected a recipe's name or a path"),
        ("''", "unknown recipe ''"),
        ("${{ env.RECIPE }}", "it cannot use ${{ }}"),
        ("./nightly.yml", "files form a cycle: nightly.yml -> nightly.yml"),
        ("./tests", "there is no file"),
    ],
)
def test_a_wrong_name_is_reported_with_its_line(write, extends, said):
    with pytest.raises(UsageError) as caught:
        load([write(f"registry: ghcr.io/acme/ml\nextends: {extends}\n")])
    (line,) = str(caught.value).splitlines()
    assert "nightly.yml:2: extends: " in line and said in line


def test_a_misspelt_extends_is_the_only_mistake_reported(write):
    with pytest.raises(UsageError) as caught:
        load([write(TEN_LINES.replace("extends", "extend"))])
    assert str(caught.value).endswith("nightly.yml:1: unknown key 'extend'; did you mean 'extends'?")


@pytest.mark.parametrize(
    "saved",
    [
        TEN_LINES.replace("\n", "\r\n").encode("utf-8-sig"),
        TEN_LINES.encode("utf-16"),
        TEN_LINES.replace(": wheels", ":\xa0wheels \t"),
        TEN_LINES.replace(": wheels", ":\n- 'wheels'\n-"),
        TEN_LINES.partition("\n")[2] + "extends: [wheels, wheels]",
    ],
)
def test_however_the_file_is_saved_it_means_the_same(write, saved):
    assert signature(write(saved, "saved.yml")) == signature(write(TEN_LINES))


def test_null_removes_what_the_recipe_has_and_a_blank_with_nothing_to_remove_is_empty(write):
    write("sign: {key: k.pem}\nvariants: {a: {matrix: {x: [1], y: [2]}}, b: {}}", "base.yml")
    project = load([write("extends: base.yml\nsign: null\nvariants: {a: {matrix: {y: ~}}, b: null, c: }")])
    assert (project.config.sign, [cell.name for cell in project.cells]) == (None, ["a-1", "c"])
    assert load([write("extends: wheels\nsign:")]).config.sign


def test_a_key_that_is_left_blank_does_not_remove_the_recipes_checks(write):
    with pytest.raises(UsageError) as caught:
        load([write(TEN_LINES.replace("mine:", "# mine:"))])
    assert str(caught.value).endswith(
        ".yml:8: `checks` is blank; delete the line to keep what wheels.yml has there, or write null to remove it"
    )
