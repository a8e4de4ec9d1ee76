"""GitHub's expressions, `env.NAME`, and what else a whole configuration does with templates."""

import pytest

from nightly.config.load import load
from nightly.config.lock import Lock
from nightly.plan.planner import Planner
from nightly.support.errors import UsageError

MATRIX = """\
py: [3.10]
os: [Ubuntu]
zero: [0]
quoted: ['0']
off: [false]
word: ['false']
archs: [[80, 90]]
c++: [17]
names: [{ubuntu: noble, '12.9': old}]
"""


@pytest.fixture
def project(tmp_path):
    def make(text):
        (tmp_path / "m.yml").write_text(MATRIX)
        (tmp_path / "Dockerfile").write_text("FROM scratch\n")
        (tmp_path / "nightly.yml").write_text(text)
        return load([tmp_path / "nightly.yml"])

    return make


@pytest.fixture
def value(project):
    def of(expression):
        made = project(
            "variants:\n  v: {matrix: m.yml}\n  w: {matrix: {abi: [0]}, vars: {own: x}}\n"
            "vars: {plus: 2.9.0+cu129, no: false}\n"
            f"images:\n  a:\n    context: .\n    variants: v\n    args:\n      A: >-\n        ${{{{ {expression} }}}}\n"
        )
        return made.image("a", made.names(made.stand_in_lock(), made.cells[0])).args["A"]

    return of


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("matrix.abi || '1'", "1"),
        ("matrix.abi && format('-abi{0}', matrix.abi)", ""),
        ("vars.own || 'none'", "none"),
        ("matrix.zero || 'falsy'", "falsy"),
        ("matrix.quoted || 'falsy'", "0"),
        ("matrix.off && 'on' || 'off'", "off"),
        ("matrix.word && 'on' || 'off'", "on"),
        ("vars.no && 'a var is text'", "a var is text"),
        ("matrix.off == false", "true"),
        ("matrix.off == 'false'", "false"),
        ("matrix.py || 'x'", "3.10"),
        ("matrix.py == '3.10' && matrix.py != '3.1' && matrix.py == 3.1", "true"),
        ("matrix.os == 'ubuntu'", "true"),
        ("'10' > '9'", "false"),
        ("'10' > 9", "true"),
        ("'abc' < 1 || 'abc' >= 1", "false"),
        ("null == 0 && '' == 0 && true == 1", "true"),
        ("!matrix.abi == true", "true"),
        ("true || false && false", "true"),
        ("(true || false) && false", "false"),
        ("1.50 || 0", "1.5"),
        ("0xff", "255"),
        ("'it''s }} ${{ date }}'", "it's }} ${{ date }}"),
        ("format('{{{0}}}{1}{0}', matrix.py, null)", "{3.10}3.10"),
        ("contains(matrix.os, 'BUN') && startsWith(matrix.os, 'u') && ENDSWITH(matrix.py, '10')", "true"),
        ("contains(matrix.archs, 9)", "false"),
        ("contains(matrix.archs, 90)", "true"),
        ("contains(fromJSON('[\"ubuntu\"]'), matrix.os)", "true"),
        ("join(matrix.archs, ';')", "80;90"),
        ("replace(vars.plus, '+', '-')", "2.9.0-cu129"),
        ("matrix.names[matrix.os]", "noble"),
        ("matrix['names']['12.9']", "old"),
        ("matrix['c++']", "17"),
        ("join(matrix.names.*, '+')", "noble+old"),
        ("""join(fromJSON('[{"a":1},{"b":2},{"a":3}]').*.a)""", "1,3"),
        ("case(matrix.os == 'debian', 'd', matrix.os == 'ubuntu', 'u', 'other')", "u"),
        ("case(false, 'a', 'default')", "default"),
        ("""toJSON(fromJSON('{"a":[1,null]}'))""", '{\n  "a": [\n    1,\n    null\n  ]\n}'),
        ("format('{0} {1} {2} {3} {4}', .5, +1, 0o17, 1e21, -0)", "0.5 1 15 1e+21 0"),
        ("Infinity > 1e308 && NaN != NaN", "true"),
        ("strftime('%Y-%m-%d')", "2000-01-01"),
    ],
)
def test_values(value, expression, expected):
    assert value(expression) == expected


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("matrix.abii || '1'", "did you mean 'matrix.abi'"),
        ("true || vars.plsu", "did you mean 'vars.plus'"),
        ("true || sources.up.commit", "unknown name 'sources.up.commit'"),
        ("true || startWith('a', 'b')", "did you mean 'startsWith'"),
        ("format('{0}', matrix.abi)", "in variant 'v', unknown name 'matrix.abi'"),
        ("replace('a', 'b')", "write replace(TEXT, OLD, NEW)"),
        ("format('{1}', 'a')", "no value for {1}"),
        ("format('{a}')", "double any other brace"),
        ('matrix.abi || "1"', "single quotes"),
        ("matrix.c++", "goes in quotes, as in matrix['c++']"),
        ("matrix.os = 'a'", "expected an operator"),
        ("matrix.archs || 1", "several values"),
        ("github.sha", "use env.NAME"),
        ("secrets.KEY", "build.secrets"),
        ("env.HF_TOKEN || ''", "is a secret"),
        ("__import__('os')", "unknown function"),
        pytest.param("(" * 3000, "nested too deeply", id="brackets"),
        pytest.param("0 || " * 3000 + "1", "nested too deeply", id="chain"),
        pytest.param("replace(" * 9 + "'a'" + ", 'a', 'aaaaaaaaaa')" * 9, "limit of 65,536", id="growth"),
    ],
)
def test_mistakes(value, expression, words):
    with pytest.raises(UsageError, match=r"nightly.yml:10: ") as caught:
        value(expression)
    assert words in str(caught.value)


def test_a_fallback_for_a_key_that_no_cell_has_is_a_warning(project):
    [warning] = project("vars:\n  a: ${{ matrix.abi || 1 }}\n").warnings
    assert warning.endswith("nightly.yml:2: no cell has matrix.abi, so it is always empty")


ENV = "images:\n  a:\n    context: .\n    tags: ${{ env.PREFIX || 'main' }}-${{ env.REVISION }}\n"


def test_the_lock_keeps_what_the_environment_gave(project, monkeypatch, tmp_path):
    monkeypatch.delenv("PREFIX", raising=False)
    monkeypatch.setenv("REVISION", "abc1234")
    made = project(ENV)
    stored = made.with_env(Lock.at(made.stand_in_lock().time)).model_dump_json()
    monkeypatch.setenv("PREFIX", "later")
    monkeypatch.delenv("REVISION")
    [job] = Planner(made, tmp_path / "state").plan(made.with_env(Lock.parse(stored, "lock"))).jobs.values()
    assert job.tags == ("main-abc1234",)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({}, "REVISION is not set"),
        ({"REVISION": "https://me:hunter22@host/x"}, "is a secret"),
        ({"REVISION": "x-0123456789", "SOME_TOKEN": "0123456789"}, "is a secret"),
    ],
)
def test_a_variable_that_is_unset_or_holds_a_secret_is_refused(project, monkeypatch, env, words):
    monkeypatch.delenv("REVISION", raising=False)
    for name, text in env.items():
        monkeypatch.setenv(name, text)
    made = project(ENV)
    with pytest.raises(UsageError, match=f"nightly.yml:4: .*{words}"):
        made.with_env(Lock.at(made.stand_in_lock().time))


@pytest.mark.parametrize(
    "use", ["build: {secrets: {s: {env: REVISION}}}", "notify: {url-env: REVISION}", "sign: {key: 'env://REVISION'}"]
)
def test_a_variable_that_the_configuration_uses_as_a_secret_is_refused(project, use):
    with pytest.raises(UsageError, match=r"env\.REVISION is a secret"):
        project(ENV + use)


def test_values_that_are_not_text_take_templates(project):
    text = """\
variants: {v: {matrix: {gpu: [true, false]}}}
lanes: {gpu: {gpus: all}}
images:
  a:
    context: .
    timeout: ${{ matrix.gpu && '6h' || '1h' }}
    checks:
      c:
        run: "true"
        lane: ${{ matrix.gpu && 'gpu' || 'default' }}
        timeout: ${{ matrix.gpu && 20 || 5 }}m
        allow-skip: ${{ !matrix.gpu }}
"""
    made = project(text)
    images = [made.image("a", made.names(made.stand_in_lock(), cell)) for cell in made.cells]
    found = [(i.timeout, i.checks["c"].lane, i.checks["c"].timeout, i.checks["c"].allow_skip) for i in images]
    assert found == [(21600, "gpu", 1200, False), (3600, "default", 300, True)]
    with pytest.raises(UsageError, match=r"nightly.yml:11: timeout: '20x' is not a duration"):
        project(text.replace("}}m", "}}x"))
    with pytest.raises(UsageError, match=r"nightly.yml:10: unknown lane 'gpus'"):
        project(text.replace("'gpu'", "'gpus'"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("variants:\n  v:\n    matrix:\n      os: [a]\n      cuda: ${{ fromJSON(inputs.versions) }}", 5),
        ("variants:\n  v:\n    matrix:\n      os:\n        - a\n        - x${{ env.OS }}", 6),
        ("variants:\n  v:\n    matrix:\n      os: [a]\n      include: ${{ fromJSON(inputs.more) }}", 5),
        ("variants:\n  v:\n    matrix: m.yml\n    include:\n      - tag: ${{ date }}", 5),
        ("variants:\n  v:\n    matrix: ${{ fromJSON(needs.read.outputs.config) }}", 3),
        ("name: x\nregistry: ghcr.io/${{ env.OWNER }}", 2),
        ("build:\n  jobs: ${{ env.JOBS }}", 2),
        ("images:\n  a:\n    context: .\n    needs: ${{ matrix.parent }}", 4),
        ("images:\n  a:\n    context: .\n    args:\n      ${{ cell }}: 1", 5),
    ],
)
def test_a_template_where_none_is_filled_in_is_refused_with_its_line(project, text, line):
    with pytest.raises(UsageError, match=rf"^\S*nightly.yml:{line}: [^\n]*cannot use \$\{{\{{ \}}\}}[^\n]*$"):
        project(text)


@pytest.mark.parametrize("entry", ["moving_tags: ['${{ cell }}']", "arg: {A: '${{ cell }}'}"])
def test_a_misspelt_key_is_not_blamed_for_its_template_too(project, entry):
    with pytest.raises(UsageError, match=r"^[^\n]*did you mean[^\n]*$"):
        project("images:\n  a:\n    context: .\n    " + entry)


@pytest.mark.parametrize(
    ("settings", "cells"),
    [
        ("exclude: {os: b}", [("1", "a", "2.1", "n"), ("2", "a", "2.1", "n")]),
        ("drop: torch, exclude: [{os: a}]", [("2", "b", "n")]),
        ("drop: [torch, nccl], exclude: {cuda: 1}, include: {os: a, x: y}", [("2", "a", "y"), ("2", "b")]),
        ("drop: [include, exclude], exclude: {os: a}, include: {os: c}", [("1", "b"), ("2", "b"), ("c",)]),
    ],
)
def test_a_variant_adds_to_its_matrix_file(project, tmp_path, settings, cells):
    matrix = "cuda: [1, 2]\nos: [a, b]\nexclude: [{cuda: 1, os: b}]\ninclude: [{torch: 2.1, nccl: n}]\n"
    (tmp_path / "file.yml").write_text(matrix)
    made = project(f"variants:\n  v: {{matrix: file.yml, {settings}}}")
    assert [tuple(cell.matrix.values()) for cell in made.cells] == cells


def test_a_mistake_in_an_added_exclude_names_its_own_line(project):
    with pytest.raises(UsageError, match=r"nightly.yml:6: exclude names an unknown axis 'oss'"):
        project("variants:\n  v:\n    matrix: m.yml\n    exclude:\n      - os: a\n      - oss: b\n")
