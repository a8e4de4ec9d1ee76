"""With the recipes' settings and the real nvcc, ccache never changes what is built."""

import os
import random
import re
import shlex

import pytest

from sandbox.images import bases
from sandbox.services import minio
from tests.helpers import ROOT

COMMON = ROOT / "dockerfiles/common"
KERNEL = """
#include "all.h"
#ifndef __CUDA_ARCH__
#include "host.h"
int on_host() { return HOST + HOST_FLAG + 1000 /* host */; }
#elif __CUDA_ARCH__ == 900
#include <hopper.h>
#if __has_include(<optional.h>)
#define OPTIONAL 1
#else
#define OPTIONAL 0
#endif
#endif

__global__ void kernel(float* out) {
  out[0] = out[1] / ALL + 2000 /* all */;
#if __CUDA_ARCH__ == 900
  out[2] = HOPPER + HOPPER_FLAG + OPTIONAL + 3000 /* hopper */;
#endif
}
"""
START = {
    "kernel.cu": KERNEL,
    "all.h": "#define ALL 3\n",
    "host.h": "#define HOST 1\n",
    "late/hopper.h": "#define HOPPER 1\n",
    "early/hopper.h": None,
    "late/optional.h": None,
    "flags": "-DHOST_FLAG=1 -DHOPPER_FLAG=1",
    "appended": "",
    "archs": "75 80 90",
}
# Each changes the object. Most are hidden from a single run of the preprocessor.
EDITS = {
    "host code": ("kernel.cu", "1000 /* host */", "1001"),
    "hopper code": ("kernel.cu", "3000 /* hopper */", "3001"),
    "host header": ("host.h", "1", "2"),
    "hopper header": ("late/hopper.h", "1", "2"),
    "a header that hides another": ("early/hopper.h", None, "#define HOPPER 7\n"),
    "a header that one architecture asks for": ("late/optional.h", None, ""),
    "host flag": ("flags", "HOST_FLAG=1", "HOST_FLAG=2"),
    "hopper flag": ("flags", "HOPPER_FLAG=1", "HOPPER_FLAG=2"),
    "a flag in the environment": ("appended", "", "--use_fast_math"),
    "architectures": ("archs", "80", "86"),
}
MORE_EDITS = {
    "common code": ("kernel.cu", "2000 /* all */", "2001"),
    "common header": ("all.h", "3", "5"),
    "fewer architectures": ("archs", "75 ", ""),
    "compiler flag": ("flags", "-DHOST", "-lineinfo -DHOST"),
    "a comment": ("all.h", "\n", " // nothing\n"),
}
# How torch's CMake calls nvcc, and how the setup.py of a domain library or an extra does.
CMAKE = "$CMAKE_CUDA_COMPILER_LAUNCHER /usr/local/cuda/bin/nvcc -MD -MT kernel.o -MF kernel.d -x cu"
SETUPTOOLS = "use_launcher; $PYTORCH_NVCC"


def edited(*edits):
    state = dict(START)
    for name, old, new in edits:
        state[name] = new if old is None else state[name].replace(old, new)
    return state


class Compiler:
    """A container with one ccache."""

    def __init__(self, box, name, folder):
        self.box, self.name, self.folder = box, name, folder

    def shell(self, script):
        prelude = "source /recipe/compile.sh >/dev/null; cd /work"
        return self.box.docker("exec", "--env=MAX_JOBS=1", self.name, "bash", "-ec", f"{prelude}; {script}")

    def write(self, files):
        for name, text in files.items():
            file = self.folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            if text is not None:
                file.write_text(text)
                os.utime(file, (0, 0))  # with -lineinfo, nvcc writes a source's time into the object

    def object(self, state, command):
        self.write(state)
        archs = " ".join(f"-gencode arch=compute_{arch},code=sm_{arch}" for arch in state["archs"].split())
        appended = f"export NVCC_APPEND_FLAGS={shlex.quote(state['appended'])}"
        self.shell(f"{appended}; {command} {archs} {state['flags']} -Iearly -Ilate -c kernel.cu -o kernel.o")
        # nvcc writes its process id into the name of a temporary file, and that name into the object.
        return re.sub(rb"tmpxft_[0-9a-f]{8}", b"", (self.folder / "kernel.o").read_bytes())

    def cold(self, state):
        return self.object(state, "nvcc")

    def hits(self, *kinds):
        counters = dict(line.split("\t") for line in self.shell("ccache --print-stats").splitlines())
        return sum(int(counters[f"{kind}_cache_hit"]) for kind in kinds or ("preprocessed", "direct"))


@pytest.fixture(scope="module")
def compiler(box, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    mounts = (f"--volume={COMMON}:/recipe:ro", f"--volume={folder}:/work", "--env=PYTHONPATH=/work/python")
    name = box.docker("run", "--detach", "--network=none", *mounts, bases.cuda(box), "sleep", "infinity").strip()
    compiler = Compiler(box, name, folder)
    # All that use_launcher asks of torch.
    torch = {"torch/utils/cpp_extension.py": "-std=c++17", "torch-1.dist-info/RECORD": ""}
    compiler.write({f"python/{path}": text for path, text in torch.items()})
    compiler.shell("ln -s /usr/bin/python3 /usr/local/bin/python")
    yield compiler
    box.docker("rm", "--force", name)


@pytest.fixture(scope="module")
def first(compiler):
    """The object before any edit, which is then in the cache."""
    compiler.object(START, SETUPTOOLS)
    return compiler.object(START, CMAKE)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_a_new_object(compiler, first, edit):
    assert compiler.object(edited(EDITS[edit]), CMAKE) != first


@pytest.mark.parametrize("edit", ["host header", "hopper code"])
def test_so_it_does_for_an_extension(compiler, first, edit):
    state = edited(EDITS[edit])
    assert compiler.object(state, SETUPTOOLS) == compiler.cold(state) != first


@pytest.mark.parametrize("command", [CMAKE, SETUPTOOLS])
def test_what_changes_no_code_still_hits(compiler, first, command):
    before = compiler.hits()
    state = edited(MORE_EDITS["a comment"], ("flags", "-DHOST", "-I/elsewhere -DUNUSED -DHOST"))
    assert compiler.object(state, command) == first
    assert compiler.hits() == before + 1


def test_a_warm_cache_equals_a_cold_one_over_a_series_of_edits(compiler):
    edits = EDITS | MORE_EDITS
    dice = random.Random(19)
    applied, seen = set(), {}
    before = compiler.hits()
    for name in dice.sample(sorted(edits), 8):
        # Now and then the edit is reverted and made again, so that the cache has something to answer with.
        for _ in range(dice.choice((1, 3))):
            applied ^= {name}
            state = edited(*(edits[chosen] for chosen in sorted(applied)))
            if frozenset(applied) not in seen:
                seen[frozenset(applied)] = compiler.cold(state)
            assert compiler.object(state, CMAKE) == seen[frozenset(applied)], sorted(applied)
    assert compiler.hits() - before >= 4


def test_an_unchanged_kernel_runs_no_preprocessor(compiler, first):
    before = compiler.hits("direct")
    assert compiler.object(START | {"early/unrelated.h": ""}, CMAKE) == first
    assert compiler.object(START, f"ccache {CMAKE}") == first  # as in a project that adds a launcher of its own
    assert compiler.hits("direct") == before + 2


def test_an_entry_from_the_old_settings_is_never_served(compiler):
    compiler.write({"old.cpp": "int old() { return 1; }\n"})
    compiler.shell("env -u CCACHE_NAMESPACE -u CCACHE_NODIRECT /usr/bin/ccache g++ -c old.cpp")
    before = compiler.hits()
    compiler.shell("ccache g++ -c old.cpp")
    assert compiler.hits() == before


def test_an_error_is_shown_as_nvcc_words_it(compiler):
    compiler.write({"broken.cu": "#if __CUDA_ARCH__ == 900\n#error not for Hopper\n#endif\n"})
    said = compiler.shell("ccache nvcc -arch=sm_90 -c broken.cu 2>&1 || echo failed")
    assert said.count("error: #error not for Hopper") == 1
    assert said.endswith("failed\n")


def test_with_its_secret_sccache_takes_ccaches_place_and_shares_through_s3(box, tmp_path):
    (secrets := tmp_path / "secrets").mkdir()
    login = f"[default]\naws_access_key_id = {minio.USER}\naws_secret_access_key = {minio.PASSWORD}\n"
    (secrets / "aws-credentials").write_text(login)
    mounts = {COMMON: "/recipe:ro", tmp_path: "/work", secrets: "/run/secrets", bases.wheels("sccache"): "/sccache"}
    options = [f"--volume={source}:{target}" for source, target in mounts.items()]
    options += ["--network=host", "--env=PIP_FIND_LINKS=/sccache", "--env=AWS_EC2_METADATA_DISABLED=true"]

    class OnANewBuilder(Compiler):
        def shell(self, script):
            prelude = "python3 -m venv /v; . /v/bin/activate; MAX_JOBS=1; source /recipe/compile.sh; cd /work"
            self.said = box.docker("run", "--rm", *options, bases.cuda(box), "bash", "-ec", f"{prelude}; {script}")

    with minio.serve(tmp_path / "minio") as address:
        settings = f'bucket = "{minio.BUCKET}"\nendpoint = "{address}"\nregion = "here"\nuse_ssl = false\n'
        (secrets / "sccache").write_text(f'[cache.s3]\n{settings}no_credentials = false\nkey_prefix = ""\n')
        compiler, changed = OnANewBuilder(box, "", tmp_path), edited(EDITS["hopper code"], EDITS["host code"])
        first = compiler.object(START, CMAKE)
        assert re.search(r"Cache hits +0\n", compiler.said) and "s3" in compiler.said
        assert compiler.object(START, CMAKE) == first and re.search(r"Cache misses +0\n", compiler.said)
        warm = compiler.object(changed, CMAKE)
        assert first != warm == compiler.object(changed, f"sccache --stop-server; SCCACHE_RECACHE=1 {CMAKE}")
