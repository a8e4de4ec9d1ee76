import subprocess
import sys
import time

import pytest

from nightly.engine.progress import Progress, Watcher

STEP = "[build 2/3] RUN make"
PIP_RETRY = "WARNING: Retrying (Retry(total={}, connect=None)) after connection broken by 'ConnectionResetError': /x/"
NO_DISTRIBUTION = "ERROR: No matching distribution found for x"


def follow(*lines):
    progress = Progress(Watcher())
    progress.feed("".join(f"{line}\n" for line in lines))
    return progress


def failed_step(*output, code=1, command="make"):
    error = f'process "/bin/sh -c {command}" did not complete successfully: exit code: {code}'
    lines = [f"#7 1.250 {line}" for line in output]
    return follow(f"#7 {STEP}", *lines, f"#7 ERROR: {error}", f"ERROR: failed to solve: {error}").diagnose()


@pytest.mark.parametrize(
    ("cause", "output"),
    [
        ("step", ["a.cpp:3:1: error: expected ';'"]),
        ("step", ["Retrying after Connection reset by peer", "a.cu(12): error: identifier is undefined"]),
        ("step", ["a.cpp:9:5: error: no member", '    9 |   CHECK(ok, "CUDA out of memory");']),
        ("step", ["test_login: expected 401 Unauthorized", "unexpected EOF while parsing"]),
        ("memory", ["c++: fatal error: Killed signal terminated program cc1plus"]),
        ("memory", ["nvcc error   : 'cicc' died due to signal 9 (Kill signal)"]),
        ("memory", ["cc1plus: out of memory allocating 65536 bytes"]),
        ("disk", ["a.cpp:1:1: fatal error: error writing to /tmp/cc.s: No space left on device"]),
        ("disk", ["FileNotFoundError: [Errno 2] No usable temporary directory found in ['/tmp', '/var/tmp']"]),
        ("network", ["Temporary failure resolving 'mirror.example'"]),
        ("network", ["curl: (22) The requested URL returned error: 503"]),
        ("network", ["ReadTimeoutError: HTTPSConnectionPool(host='index.example', port=443): Read timed out."]),
        ("step", ["curl: (22) The requested URL returned error: 404"]),
        ("step", ["Connection refused, retrying", *["compiling"] * 50, "AssertionError"]),
        ("step", [PIP_RETRY.format(4), "Successfully installed x-1", "    def f(:", "SyntaxError: invalid syntax"]),
        ("step", [PIP_RETRY.format(0), "Collecting x", "SyntaxError: invalid syntax"]),
        ("step", [PIP_RETRY.format(4), NO_DISTRIBUTION]),
        ("network", [PIP_RETRY.format(1), PIP_RETRY.format(0), NO_DISTRIBUTION]),
        ("step", ["curl: (7) Failed to connect", "Warning: Will retry in 1 seconds", "make: *** No rule to make"]),
        ("network", ["Warning: Will retry in 1 seconds", "curl: (7) Failed to connect", "make: *** [get] Error 7"]),
        ("network", ["W: Failed to fetch: Temporary failure resolving 'mirror'", "E: Unable to locate package g++"]),
        ("network", ["fatal: Could not resolve host: forge", "subprocess.CalledProcessError: Command 'git' failed"]),
        ("network", ["Connection refused, retrying"]),
        ("step", ["out of memory, retrying with a smaller batch", "NameError: name 'x' is not defined"]),
    ],
)
def test_why_a_step_failed(cause, output):
    assert failed_step(*output)[:2] == (cause, STEP)


def test_the_exit_code_is_evidence_and_the_command_is_not():
    assert failed_step(code=137).cause == "memory"
    assert failed_step(command="make || echo out of memory or connection refused").cause == "step"


@pytest.mark.parametrize(
    ("cause", "error"),
    [
        ("login", "failed to push r/app:1: unexpected status from PUT request: 401 Unauthorized"),
        ("login", "failed to push r/app:1: denied: permission_denied: write_package"),
        ("network", "failed to push r/app:1: unexpected status: 429 Too Many Requests"),
        ("network", 'failed to do request: Put "http://r/v2/app/manifests/1": EOF'),
        ("network", "failed to authorize: failed to fetch oauth token: unexpected status: 503 Service Unavailable"),
        ("network", "failed to solve: DeadlineExceeded: context deadline exceeded"),
        ("disk", "write /var/lib/buildkit/ingest/data: no space left on device"),
        ("other", "open context: permission denied: unknown"),
    ],
)
def test_why_buildkit_itself_failed(cause, error):
    assert follow("#9 exporting to image", f"#9 ERROR: {error}", f"ERROR: {error}").diagnose().cause == cause


def test_the_first_compiler_error_outlives_a_long_tail():
    diagnosis = failed_step("\x1b[1ma.cpp:3:1: \x1b[31merror: \x1b[0mfirst", *["x" * 5000] * 500, "ninja: stopped")
    assert diagnosis.summary == "a.cpp:3:1: error: first"
    assert diagnosis.excerpt.startswith(diagnosis.summary)
    assert diagnosis.excerpt.endswith("ninja: stopped")
    assert len(diagnosis.excerpt) < 10_000


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("include(cmake/gone.cmake)", "(include): include could not find requested file: cmake/gone.cmake"),
        ('message(FATAL_ERROR "No cuDNN.\\nSet CUDNN_ROOT.")', "(message): No cuDNN. Set CUDNN_ROOT."),
    ],
)
def test_a_cmake_error_comes_with_its_cause(tmp_path, script, cause):
    (tmp_path / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\n{script}\n")
    command = [sys.executable, "-m", "cmake", "-S", tmp_path, "-B", tmp_path / "build"]
    said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert failed_step(*said.splitlines()).summary == f"CMake Error at CMakeLists.txt:3 {cause}"
    # pip indents all that a build prints.
    assert failed_step(*(f"  {line}" for line in said.splitlines())).summary.endswith(cause)


def test_caches_and_bystanders_take_no_blame():
    progress = follow(
        *("#2 importing cache manifest from r/cache", "#2 ERROR: 401 Unauthorized"),
        *("#5 [other 1/1] RUN sleep", f"#7 {STEP}", "#5 ERROR: context canceled", "#7 ERROR: it broke"),
        *("#9 exporting cache to registry", "#9 ERROR: 412", "ERROR: failed to solve: it broke"),
    )
    assert progress.diagnose()[:3] == ("other", STEP, "it broke")
    assert progress.cache_export_error() == "412"


def test_steps_are_announced_once_and_a_timeout_names_the_last():
    seen = []
    progress = Progress(Watcher(lambda news: seen.append(str(news))))
    progress.feed(f"#1 [internal] load build definition\n#7 {STEP}\n#7 0.1 one\n\n#7 {STEP}\n#7 0.2 two\n")
    assert seen == [STEP]
    assert progress.stopped("timeout", "late") == ("timeout", STEP, "late", "one\ntwo")


def test_a_steps_own_count_is_passed_on_sparingly(monkeypatch):
    seen, clock = [], [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    progress = Progress(Watcher(lambda news: seen.append(str(news))))
    progress.feed(f"#7 {STEP}\n")
    for seconds, line in [(0, "[4127/7310] a.o"), (0, "[5000/7310] b.o"), (9, "[4128/7310] c.o"), (0, "[ 90%] Built")]:
        clock[0] += seconds
        progress.feed(f"#7 1.5 {line}\n")
    assert seen == [STEP, f"[4127/7310] {STEP}", f"[ 90%] {STEP}"]


def test_only_steps_that_end_well_are_reported_as_ended():
    ended = []
    progress = Progress(Watcher(on_end=lambda *step: ended.append(step)))
    progress.feed(
        "#5 one\n#5 CACHED\n#6 two\n#6 0.1 DONE 1s\n#6 DONE 0.2s\n#7 three\n#7 ERROR: no\n#8 four\n#8 CANCELED\n"
    )
    assert ended == [("one", False), ("two", True)]


def test_an_end_without_a_word():
    assert follow().diagnose().summary == "docker buildx ended without a word"
