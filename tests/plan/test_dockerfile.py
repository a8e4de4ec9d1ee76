import pytest

from nightly.plan.dockerfile import analyse


@pytest.mark.parametrize(
    ("text", "outside"),
    [
        ("FROM a\nRUN cat > f << 'EOF'\nfrom x import y\nEOF\nCOPY --from=b / /\n", ["a", "b"]),
        ('FROM a\nRUN cat <<\\EOF 3<<- "A B"\nFROM x\nEOF\nFROM y\n\tA B\nCOPY --from=b / /\n', ["a", "b"]),
        ("FROM a\nRUN echo $(( 1 << 2 )) && cat <<<text\nCOPY --from=b / /\n", ["a", "b"]),
        ("FROM tools-$BUILDARCH\nCOPY --from=b / /\n", ["tools-amd64", "b"]),
        ("FROM a:${TARGETARCH}${TARGETVARIANT}", ["a:arm64"]),
        ("ARG A='$B'\nARG C=\"x y\"\nFROM a:${A#?}-${C#x?}", ["a:B-y"]),
        ("FROM a AS one\nONBUILD COPY --from=b / /\nFROM one\n", ["a", "b"]),
        ("FROM a\nRUN --mount=FROM=b,target=/b echo \fFROM x\n", ["a", "b"]),
        ("FROM docker.io/library/context:latest\nCOPY --from=docker.io/team/tool:1 / /", ["context", "team/tool:1"]),
    ],
)
def test_a_dockerfile_is_read_as_buildkit_reads_it(text, outside):
    found = analyse(text, {}, None, ["context", "team/tool:1"], "linux/arm64/v8", "linux/amd64")
    assert list(found.outside) == outside


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("FROM a AS parent\nARG ID=inherited\nFROM parent\n", "inherited"),
        ("FROM a AS parent\nENV ID=from-env\nFROM parent\n", "from-env"),
        ("ARG ID=top\nFROM a\nARG ID\n", "top"),
        ("ARG ID=not-declared-in-the-stage\nFROM a\n", "none"),
        ("FROM a AS sibling\nARG ID=other\nFROM a\n", "none"),
    ],
)
def test_a_stage_sees_its_own_and_its_parents_variables(text, name):
    text += "RUN --mount=type=cache,id=${ID:-none},target=/c true"
    assert list(analyse(text, {}, None, [], "linux/amd64").mounts) == [name]


@pytest.mark.parametrize(
    ("written", "built"),
    [
        ("FROM t AS t\nRUN a\nFROM t", "FROM t AS t-stage\nRUN a\nFROM t-stage"),
        ("ARG B=t:latest\nFROM $B AS T\nRUN a", "ARG B=t:latest\nFROM $B AS t-stage\nRUN a"),
        (
            "FROM t AS a\nFROM b AS t\nFROM a\nCOPY --from=t \\\n <<E /\nt\nE",
            "FROM t AS a\nFROM b AS t-stage\nFROM a\n\nCOPY --from=t-stage  <<E /\nt\nE",
        ),
        ("FROM t AS t\nFROM t\nRUN a", None),
        ("FROM t:1 AS t\nRUN a", None),
        ("FROM scratch AS up\nRUN a\nFROM t\nCOPY --from=up / /", None),
    ],
)
def test_only_a_stage_that_a_base_would_replace_is_renamed(job, written, built):
    assert job(written, sources="up").build.dockerfile.decode() == (built or written)


def test_a_cache_mount_without_an_id_takes_its_folders_name(job):
    steps = "FROM base\nRUN --mount=type=cache,target=/root/.ccache,sharing=locked a\n"
    steps += "RUN --mount=type=cache,target=/ccache --mount=type=cache,target=/pip b\n"
    build = job(steps, caches="ccache").build
    assert build.dockerfile.decode().count(",id=ccache ") == 2
    [mounts] = build.mounts.values()
    assert (list(mounts), mounts["ccache"].steps, mounts["ccache"].exclusive) == (["ccache"], 2, True)


@pytest.mark.parametrize(
    ("text", "outside"),
    [
        ("FROM a AS one\nFROM b AS unused\nFROM c\nCOPY --from=one / /\n", ["c", "a"]),
        ("FROM a\nfrom scratch\ncopy --from=0 / /\nCOPY --link --from=d:1 / /\n", ["a", "d:1"]),
        ("ARG V=1\nARG I=x:$V\nFROM --platform=$BUILDPLATFORM ${I}-${NO:-d}${V:+s}\n", ["x:1-ds"]),
        ("ARG GIVEN=no\nFROM x:${GIVEN%.*}-${GIVEN##*.}-${GIVEN//./_}-$TARGETARCH\n", ["x:1.2-3-1_2_3-arm64"]),
        ("FROM a\nRUN --mount=type=bind,\\\n# note\nfrom=e --mount=from=f,target=/f true --from=no\n", ["a", "e", "f"]),
        ("FROM a\nRUN <<EOF cat\nFROM no\nEOF\nCOPY <<-'X' /x\n\tFROM no\n\tX\nCOPY --from=b / /\n", ["a", "b"]),
        ('FROM a\nRUN echo "a <<b" $((1<<2))\nCOPY --from=b / /\n', ["a", "b"]),
        ("# escape=`\nFROM `\n  a\r\n", ["a"]),
        ("FROM replaced AS context\nCOPY --from=b / /\nFROM context\n", ["context", "b"]),
        ("FROM a AS Upper\nFROM upper\nCOPY --from=context:latest / /\n", ["a", "context"]),
    ],
)
def test_what_a_dockerfile_takes_from_outside(text, outside):
    assert list(analyse(text, {"GIVEN": "1.2.3"}, None, ["context"], "linux/arm64").outside) == outside
