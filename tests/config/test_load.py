"""Whole configurations, through `load`."""

import os
from pathlib import Path

import pytest

from nightly.config.load import find, load
from nightly.config.model import Config
from nightly.support.errors import UsageError

SAMPLE = """\
x-check: &check {timeout: 1h30m, required: no}
sources:
  lib: {git: ../lib, ref: 0123456}
variants:
  py:
    matrix: {python: [3.10, 3.9]}
    vars: {flavour: "py${{ matrix.python }}"}
vars: {flavour: plain, stamp: "d${{ date }}", place: "${{ cell }}"}
images:
  app:
    context: app
    sources: lib
    args: {A: 1, B: 2}
    tags: ${{ vars.flavour }}-${{ date }}
    checks:
      smoke: {<<: *check, run: echo hi}
build: {builders: [one, {name: two, slots: 3}]}
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="nightly.yml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write


def problems(*files):
    with pytest.raises(UsageError) as caught:
        load(files)
    return str(caught.value).replace(f"{files[0].parent}/", "").splitlines()


def test_a_whole_configuration(write, tmp_path):
    project = load([write(SAMPLE, "mes données/nightly.yml")])
    lock = project.stand_in_lock()
    assert [cell.name for cell in project.cells] == ["py-3.10", "py-3.9"]
    image = project.image("app", project.names(lock, project.cells[0]))
    assert (image.context, image.sources) == (str(tmp_path / "mes données/app"), ("lib",))
    assert image.tags == (f"py3.10-{lock.date}",)
    check = image.checks["smoke"]
    assert (check.command, check.timeout, check.required) == (("sh", "-ec", "echo hi"), 5400, False)
    source = project.config.sources["lib"]
    assert (source.git, source.ref) == (str(tmp_path / "lib"), "0123456")
    assert [(builder.name, builder.slots) for builder in project.config.build.builders] == [("one", 1), ("two", 3)]
    assert project.top_level_vars(lock) == {"flavour": "plain", "stamp": f"d{lock.date}"}


def test_later_files_merge_replace_and_remove(write, tmp_path):
    top = "images: {app: {dockerfile: D, args: {A: null, C: 3}, tags: [x], checks: {smoke: null}}}\nvariants:\n  py:\n"
    project = load([write(SAMPLE), write("", "empty.yml"), write(top, "mirror/top.yml")])
    image = project.config.images["app"]
    assert (image.args, image.tags, image.checks) == ({"B": "2", "C": "3"}, ("x",), {})
    assert (image.context, image.dockerfile) == (str(tmp_path / "app"), str(tmp_path / "mirror/D"))
    assert [cell.name for cell in project.cells] == ["default"]


def test_an_override_leaves_other_users_of_an_anchor_alone(write):
    base = write("images:\n  a: &a {context: ., args: {X: 1}}\n  b: *a\n")
    images = load([base, write("images: {a: {args: {X: 2}}}", "top.yml")]).config.images
    assert (images["a"].args, images["b"].args) == ({"X": "2"}, {"X": "1"})


def test_a_mistake_in_an_override_names_that_file(write):
    [problem] = problems(write(SAMPLE), write("images:\n  app:\n    sources: [libb]\n", "top.yml"))
    assert problem == "top.yml:3: unknown source 'libb'; did you mean 'lib'?"


def test_matrix_files_warnings_and_drop(write):
    path = write("os: [a, b]\nexclude:\n  - os: c\ninclude:\n  - os: d\n", "m.yml")
    project = load([write("variants:\n  v: {matrix: m.yml, drop: include}\n  bare:\n")])
    assert [cell.name for cell in project.cells] == ["v-a", "v-b", "bare"]
    assert project.warnings == [f"{path}:3: this exclude matches no cell"]


def test_added_values_tell_cells_apart(write):
    text = "variants: {v: {matrix: {os: [a/1], include: [{os: b, cc: x}, {os: b, cc: y}]}}}"
    assert [cell.name for cell in load([write(text)]).cells] == ["v-a-1", "v-b-x", "v-b-y"]


def test_all_mistakes_come_at_once(write):
    write("cuda: [1]\nexclude:\n  - cdua: 1\n", "m.yml")
    text = """\
registy: r.example
variants:
  bad: {matrix: m.yml}
  good: {matrix: {os: [a, b]}}
images:
  a:
    contxt: .
    needs: b
    tags: ${{ matrix.oss }}
  b:
    context: .
    context: .
    needs: a
    timeout: soon
"""
    assert sorted(problems(write(text))) == [
        "m.yml:3: exclude names an unknown axis 'cdua'; did you mean 'cuda'?",
        "nightly.yml:12: duplicate key 'context', first on line 11",
        "nightly.yml:14: images.b.timeout: 'soon' is not a duration; write it like 90s, 10m, 1h30m or 2d",
        "nightly.yml:1: unknown key 'registy'; did you mean 'registry'?",
        "nightly.yml:7: unknown key 'contxt'; did you mean 'context'?",
        "nightly.yml:8: `needs` forms a cycle: a -> b -> a; remove one link",
        "nightly.yml:9: in variant 'good', unknown name 'matrix.oss'; did you mean 'matrix.os'?",
    ]


def test_a_missing_matrix_hides_neither_another_nor_a_wrong_key(write):
    found = problems(write("variants:\n  a: {matrix: a.yml}\n  b: {matrix: b.yml}\nimags: {}\n"))
    assert [line.split(":")[1] for line in found] == ["2", "3", "4"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "expected a mapping"),
        ("- a", 1, "expected a mapping"),
        ("images:\n  a: {tags: x}", 2, "images.a.context is required"),
        ("images:\n  App: {context: .}", 2, "cannot name a repository"),
        ("images:\n  a:\n    context: .\n    tags:\n      - ok\n      - a+b", 6, "invalid tag 'a+b'"),
        ("images:\n  a: {context: ., tags: x, moving-tags: x}", 2, "both a dated and a moving tag"),
        ("images:\n  a: {context: ., bases: {b: 'Not valid'}}", 2, "not an image reference"),
        ("images:\n  a: {context: ., checks: {c: {run: x, lane: defualt}}}", 2, "did you mean 'default'"),
        ("images:\n  a: {context: ., checks: {c: {run: x, after: c}}}", 2, "cycle: c -> c"),
        ("images:\n  a: {context: ., checks: {c: {run: []}}}", 2, "expected a script, or a list"),
        ("sources:\n  a: {git: x, pypi: y}", 2, "either git or pypi"),
        ("sources:\n  a: {pypi: y, ref: main}", 2, "ref does not go with pypi"),
        ("sources:\n  a: {git: x, ref: --upload-pack=x}", 2, "not a branch, tag or commit"),
        ("sources:\n  a: {git: x, version_file: v}", 2, "did you mean 'version-file'"),
        ("sources:\n  a: {git: '${{ vars.host }}/a'}", 2, "a source cannot use"),
        ("sources:\n  a: {git: x, pinned-by: {source: a, file: f}}", 2, "cycle: a -> a"),
        ("vars:\n  a: ${{ vars.b }}\n  b: ${{ vars.a }}", 3, "cycle: a -> b -> a"),
        ("variants:\n  v:\n    matrix:\n      a: [1]\n      os:\n", 5, "the axis 'os' is empty"),
        ("variants:\n  v: {matrix: {a: [1, 2]}, cell: same}", 2, "two cells are named 'same'"),
        ("variants:\n  v: {cell: 'c${{ date }}'}", 2, "keeps its name"),
        ("notify:\n  url: x\n  formt: slack", 3, "did you mean 'format'"),
        ("x-b: &b [{name: a, slot: 1}]\nbuild: {builders: *b}", 1, "did you mean 'slots'"),
        ("caches:\n  c: {max-size: '1,5GB'}", 2, "is not a size"),
        ("build:\n  jobs: many", 2, "expected a whole number"),
    ],
)
def test_one_mistake_gives_one_message(write, text, line, words):
    [problem] = problems(write(text))
    assert problem.startswith(f"nightly.yml:{line}: ")
    assert words in problem


def test_limits_hold_across_variants_files_and_images(write):
    numbers = list(range(80))
    matrix = f"x-m: &m {{matrix: {{a: {numbers}, b: {numbers}}}}}\n"
    assert "limit of 10,000 cells" in problems(write(matrix + "variants: {a: *m, b: *m}"))[0]
    images = "".join(f"  i{n}: {{context: .}}\n" for n in range(10))
    assert "cells times images" in problems(write(f"{matrix}variants: {{a: *m}}\nimages:\n{images}"))[0]
    write(f"a: &a {numbers}\nb: [{'*a, ' * 400}]", "m.yml")
    variants = "".join(f"  v{n}: {{matrix: m.yml}}\n" for n in range(500))
    assert "matrices together" in problems(write(f"variants:\n{variants}"))[0]


@pytest.mark.parametrize(
    ("text", "count"), [("500MB", 5 * 10**8), ("1Gi", 1 << 30), ("1.5 GiB", 3 << 29), ("2g", 2 * 10**9), ("7", 7)]
)
def test_sizes(text, count):
    assert Config.model_validate({"caches": {"c": {"max-size": text}}}).cache("c").max_size == count


def test_where_the_configuration_is_found(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NIGHTLY_CONFIG", raising=False)
    with pytest.raises(UsageError, match="nightly init"):
        find([])
    for name in ("configurations/nightly.yml", "nightly.yml"):
        write("", name)
        assert find([]) == [Path(name)]
    monkeypatch.setenv("NIGHTLY_CONFIG", f"a{os.pathsep}b")
    assert find([]) == [Path("a"), Path("b")]
    assert find([Path("c")]) == [Path("c")]
