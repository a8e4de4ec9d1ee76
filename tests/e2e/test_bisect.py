import shlex
import signal

import pytest

from sandbox.fakes.httpd import Answer, serve
from tests.helpers.lab import wait_until

BROKEN = {"build.sh": "echo 'kernel.cpp:3:1: error: no such type'; exit 1\n"}
# The commit is in the step's text, as in real recipes, so that no two commits fail at a step of the same name.
WITH_COMMIT = "FROM base\nARG COMMIT\nRUN --mount=from=up,target=/src sh /src/build.sh $COMMIT\n"
TWO_SOURCES = """\
FROM base
RUN --mount=from=up,target=/up --mount=from=other,target=/other ! {}
"""


def harmless(repo, count=1):
    return [repo.commit({"noise": repo.git("rev-parse", "HEAD")}) for _ in range(count)]


def bisect(lab, *arguments, **options):
    return lab.json("bisect", "--cell", "v-1", *arguments, **options)


def add_other(lab, fails_if, **source):
    other = lab.repo("other")
    lab.config["sources"]["other"] = {"git": other.url, **source}
    lab.app["sources"].append("other")
    lab.write("app/Dockerfile", TWO_SOURCES.format(fails_if))
    return other, other.commit({"noise": ""})


def test_a_failed_build_among_128_commits(lab):
    lab.write("app/Dockerfile", WITH_COMMIT)
    lab.app["args"] = {"COMMIT": "${{ sources.up.commit }}"}
    lab.night()
    empty = "for i in $(seq {}); do git commit -q --allow-empty -m harmless; done"
    lab.up.git("-c", f"alias.many=!{empty.format(76)}", "many")
    culprit = lab.up.commit(BROKEN, "Rename a type")
    lab.up.git("-c", f"alias.many=!{empty.format(51)}", "many")
    lab.night(code=1)
    published = {tag: lab.digest("app", tag) for tag in lab.public_tags("app")}

    found = bisect(lab, "--state", "elsewhere")

    assert (found["kind"], found["source"], found["commit"]) == ("commit", "up", culprit)
    assert (found["subject"], found["good"], found["bad"]) == ("Rename a type", "26010105", "26010205")
    assert 7 <= found["builds"] <= 10
    again = lab.run(*shlex.split(found["reproduce"])[1:], code=1)
    assert "no such type" in again.stdout and culprit[:7] in again.stderr
    assert {tag: lab.digest("app", tag) for tag in lab.public_tags("app")} == published
    assert lab.json("status")["cells"][0]["nights"] == {"26010105": "built", "26010205": "failed"}


def test_a_failed_check_is_narrowed_by_images_and_steps_round_what_does_not_build(lab):
    lab.app["checks"] = {"works": {"run": "test ! -e /bug"}}
    lab.night()
    unbuildable = lab.up.commit(BROKEN)
    lab.up.commit({"build.sh": "true\n"})
    culprit = lab.up.commit({"build.sh": "touch /bug\n"}, "Add a bug")
    lab.night(code=1)
    later = harmless(lab.up, 8)
    lab.night(code=1)

    done = lab.run("bisect", "--cell", "v-1")

    assert f"the first bad commit is up {culprit}\n  subject: Add a bug\n" in done.stdout
    assert f"up {unbuildable[:7]}: cannot be tested" in done.stderr
    assert not any(commit[:7] in done.stderr for commit in later)
    assert "builds: 2\n" in done.stdout


def test_a_culprit_next_to_what_does_not_build_is_a_range(lab):
    lab.app["checks"] = {"works": {"run": "test ! -e /bug"}}
    lab.night()
    suspects = [lab.up.commit(BROKEN), lab.up.commit({"build.sh": "touch /bug\n"})]
    lab.night(code=1)
    found = bisect(lab)
    assert (found["kind"], found["commit"], found["candidates"]) == ("range", None, suspects)


def test_a_benchmark_regression(lab):
    report = """echo "[{\\"name\\": \\"step\\", \\"unit\\": \\"ms\\", \\"value\\": $(cat /version.txt)}]" """
    lab.app["benchmarks"] = {"speed": {"run": report + "> $NIGHTLY_OUT/benchmark.json", "rounds": 6}}
    lab.night()
    culprit = lab.up.commit({"version.txt": "2.0\n"})
    harmless(lab.up)
    good_image = lab.night()["images"][0]["benchmarks"][0]["baseline"]

    found = bisect(lab)

    assert (found["check"], found["commit"]) == ("speed", culprit)
    assert found["reproduce"].endswith(f"--against {good_image}")

    lab.write("app/Dockerfile", "FROM base\nRUN echo 3 > /version.txt\n")
    assert bisect(lab)["kind"] == "recipe"


def test_a_culprit_in_a_pinned_source(lab):
    other, first = add_other(lab, "test -e /other/bug", **{"pinned-by": {"source": "up", "file": "pin"}})
    lab.up.commit({"pin": first})
    lab.night()
    harmless(other)
    culprit = other.commit({"bug": ""})
    harmless(lab.up)
    bump = lab.up.commit({"pin": harmless(other)[0]})
    harmless(lab.up)
    lab.night(code=1)

    found = bisect(lab)

    assert (found["source"], found["commit"]) == ("other", culprit)
    assert f"pinned by up {bump[:7]}" in found["message"]


@pytest.mark.smoke
def test_two_sources_move_and_one_is_to_blame(lab):
    other, _ = add_other(lab, "test -e /other/bug")
    lab.night()
    harmless(lab.up)
    culprit = other.commit({"bug": ""})
    harmless(other)
    lab.night(code=1)
    found = bisect(lab)
    assert (found["source"], found["commit"]) == ("other", culprit)


def test_a_combination(lab):
    other, _ = add_other(lab, "test -e /up/half -a -e /other/half")
    lab.night()
    for repo in (lab.up, other):
        repo.commit({"half": ""})
    lab.night(code=1)
    found = bisect(lab)
    assert (found["kind"], found["commit"], found["inputs"]) == ("combination", None, ["up", "other"])


def test_a_moved_base(lab):
    lab.up.commit({"build.sh": "! grep -q poisoned /etc/marker\n"})
    lab.night()
    harmless(lab.up, 2)
    lab.box.busybox(f"{lab.name}/base:1", marker="poisoned")
    lab.night(code=1)
    found = bisect(lab)
    assert (found["kind"], found["commit"], found["inputs"]) == ("base", None, [lab.base])


def test_a_changed_dockerfile(lab):
    lab.night()
    assert "nothing to bisect" in lab.run("bisect", "--cell", "v-1", code=2).stderr
    harmless(lab.up)
    lab.write("app/Dockerfile", "FROM base\nRUN false\n")
    lab.night(code=1)
    found = bisect(lab)
    assert (found["kind"], found["commit"], found["inputs"]) == ("recipe", None, ["Dockerfile changed"])


def test_a_change_that_no_lock_holds_is_not_blamed_on_the_first_commit(lab):
    lab.write("mirror", "fine")
    lab.config["build"]["secrets"] = {"mirror": {"file": "mirror"}}
    mounts = "--mount=from=up,target=/src --mount=type=secret,id=mirror"
    lab.write("app/Dockerfile", f"FROM base\nRUN {mounts} grep -q fin /run/secrets/mirror\n")
    lab.night()
    harmless(lab.up)
    lab.write("mirror", "emptied")
    lab.night(code=1)
    found = bisect(lab, code=1)
    assert (found["kind"], found["commit"]) == ("unconfirmed", None)
    assert "what the build downloads" in found["message"]


def test_a_remembered_pass_is_not_taken_for_a_good_end(lab):
    service = Answer()
    with serve(lambda _: service) as host:
        lab.config["build"]["network"] = "host"
        lab.app["checks"] = {"works": {"run": f"wget -qO- http://{host}/"}}
        lab.night()
        harmless(lab.up)
        service.status = 404
        lab.night(code=1)
        found = bisect(lab)
    assert (found["kind"], found["commit"]) == ("check", None)


def test_trials_start_from_the_nights_caches_even_without_a_registry(lab):
    del lab.config["registry"]
    lab.app["caches"] = ["objects"]
    mounts = "--mount=from=up,target=/src --mount=type=cache,id=objects,target=/objects"
    lab.write("app/Dockerfile", f"FROM base\nRUN {mounts} sh /src/build.sh\n")
    lab.up.commit({"build.sh": "touch /objects/warm\n"})
    lab.night()
    lab.up.commit({"build.sh": "test -e /objects/warm\n"})
    culprit = lab.up.commit(BROKEN)
    lab.night(code=1)
    assert bisect(lab)["commit"] == culprit


def test_it_resumes_after_an_interruption(lab):
    lab.night()
    lab.up.commit({"build.sh": "sleep 3\n"})  # the interruption comes while this one is tried
    culprit = lab.up.commit(BROKEN)
    harmless(lab.up, 2)
    lab.night(code=1)
    log = lab.folder / "bisect.log"
    with log.open("w") as file:
        process = lab.start("bisect", "--cell", "v-1", stderr=file)
    wait_until(lambda: f"up {culprit[:7]}: bad" in log.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130

    found = bisect(lab, "--state", "elsewhere")

    assert (found["commit"], found["builds"]) == (culprit, 1)


def test_a_commit_that_reaches_the_dockerfile_only_as_an_argument(lab):
    lab.app["sources"], lab.app["args"] = [], {"COMMIT": "${{ sources.up.commit }}"}
    good = lab.up.git("rev-parse", "HEAD")
    fine, culprit, later = harmless(lab.up, 3)
    # The recipe stands for one that clones the commit itself.
    lab.write("app/Dockerfile", f"FROM base\nARG COMMIT\nRUN test $COMMIT = {good} -o $COMMIT = {fine}\n")
    lab.night("--ref", f"up={good}", "--publish")
    lab.night(code=1)
    found = bisect(lab)
    assert (found["kind"], found["commit"]) == ("commit", culprit) and later != culprit


def test_a_package_that_no_lock_holds_is_named_and_the_first_commit_is_not_blamed(lab):
    lab.write("index", "1.0")
    lab.config["build"]["secrets"] = {"index": {"file": "index"}}
    info = "/usr/lib/python3/site-packages/numpy-$v.dist-info"
    install = f"v=$(cat /run/secrets/index); mkdir -p {info}; printf 'Name: numpy\\nVersion: %s\\n' $v >{info}/METADATA"
    lab.write("app/Dockerfile", f"FROM base\nRUN --mount=from=up,target=/src --mount=type=secret,id=index {install}\n")
    lab.app["checks"] = {"works": {"run": "test -d /usr/lib/python3/site-packages/numpy-1.0.dist-info"}}
    lab.night()
    harmless(lab.up)
    lab.write("index", "2.0")
    lab.night(code=1)
    found = bisect(lab, code=1)
    assert (found["kind"], found["commit"], found["packages"]) == ("unconfirmed", None, ["numpy 1.0 → 2.0 (python)"])
