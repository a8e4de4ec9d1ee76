"""A Dockerfile's parts that are repeated for each source, and the words for what changed in a context."""

from nightly.plan.changes import differences, file_hashes
from nightly.plan.each_source import expanded
from nightly.plan.tree import Tree
from nightly.records.record import KeyParts
from tests.unit.test_keys import planner

DOCKERFILE = """\
# each-source in a comment
FROM scratch AS builder
FROM builder AS each-source-wheel
ARG EACH_SOURCE_ENV EACH_SOURCE_COMMIT
RUN --mount=from=each-source,target=/src <<END
FROM is only a word in each-source
END
FROM scratch
COPY --from=each-source-wheel \\
    /wheels /wheels
CMD ["true"]"""


def test_stages_and_instructions_are_repeated_in_one_order():
    def stage(name, variable):
        return (
            f"FROM builder AS {name}-wheel\nARG {variable}_ENV {variable}_COMMIT\n"
            f"RUN --mount=from={name},target=/src <<END\nFROM is only a word in {name}\nEND\n"
        )

    start = "# each-source in a comment\nFROM scratch AS builder\n"
    copies = "".join(f"COPY --from={name}-wheel \\\n    /wheels /wheels\n" for name in ("a", "b-c"))
    whole = f'{start}{stage("a", "A")}{stage("b-c", "B_C")}FROM scratch\n{copies}CMD ["true"]\n'
    assert expanded(DOCKERFILE, ["b-c", "a"]) == whole
    assert expanded(DOCKERFILE, []) == f'{start}FROM scratch\nCMD ["true"]\n'


def test_a_dockerfile_without_such_a_stage_stays_as_it_is():
    text = "FROM scratch\nLABEL about=each-source"
    assert expanded(text, ["a"]) == text


def test_each_stage_gets_its_source_and_its_commit(tmp_path):
    sources = {"b-c": {"git": "https://example.com/b"}, "a": {"pypi": "a"}}
    config = {"sources": sources, "images": {"app": {"context": "app", "sources": list(sources)}}}
    plan = planner(tmp_path, config, DOCKERFILE).offline()
    (job,) = plan.jobs.values()
    assert job.build.sources.keys() == sources.keys() and job.build.dockerfile_is_edited
    assert job.build.image.args == {"B_C_COMMIT": plan.lock.sources["b-c"].commit, "A_COMMIT": ""}


def test_changed_files_are_named_and_in_a_large_context_their_folders(tmp_path):
    def inputs(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            with (tmp_path / name).open("a") as file:
                file.write("more")
        tree = Tree.scan(tmp_path, tmp_path / ".dockerignore", tmp_path / "state")
        return KeyParts(recipe={"context files": tree.hash}, files={"context files": file_hashes(tree)})

    first, second = inputs("a", "src/b"), inputs("src/b", "c")
    assert differences(first, second) == ["context files changed (c, src/b)"]
    assert differences(KeyParts(recipe=first.recipe), second) == ["context files changed"]
    assert differences(second, inputs(*"defghij")) == ["context files changed (d, e, f, g, h, and 2 more)"]
    large = inputs(*(f"src/{number}" for number in range(100)))
    assert len(large.files["context files"]) == 10
    assert differences(second, large) == ["context files changed"]
    assert differences(large, inputs("src/7")) == ["context files changed (src/)"]
