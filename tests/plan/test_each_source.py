"""A Dockerfile's parts that are repeated for each source, and the words for what changed in a context."""

from nightly.plan.each_source import expanded
from tests.helpers.planning import planner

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
