"""The recipes' scripts on the real apt, pip, ccache and compilers, each case in a container of its own."""

import pytest

from sandbox.images import bases
from tests.helpers import ROOT

RECIPES = ROOT / "dockerfiles"
# `package NAME VERSION [DEPENDS]` puts one in the only archive that apt knows, with the files in /content.
PRELUDE = r"""
exec 2>&1
export PATH=/recipe/common:/recipe/torch:$PATH MAX_JOBS=1
ln -s /usr/bin/python3 /usr/local/bin/python
mkdir /archive /work && cd /work
rm -f /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] file:/archive ./' >/etc/apt/sources.list
package() {
    mkdir -p /content/DEBIAN
    printf 'Package: %s\nVersion: %s\nArchitecture: all\nDepends: %s\nMaintainer: x\nDescription: x\n' \
        "$1" "$2" "${3:-libc6}" >/content/DEBIAN/control
    dpkg-deb --build -Znone /content "/archive/$1_$2.deb" >/dev/null
    { cat /content/DEBIAN/control; echo "Filename: $1_$2.deb"; stat -c 'Size: %s' "/archive/$1_$2.deb"
      echo "SHA256: $(sha256sum <"/archive/$1_$2.deb" | cut -c1-64)"; echo; } >>/archive/Packages
    rm -r /content
}
held() { dpkg --install "/archive/$1_$2.deb" >/dev/null; apt-mark hold "$1" >/dev/null; }
nccl() { for version; do package libnccl2 "$version"; package libnccl-dev "$version" "libnccl2 (= $version)"; done; }
"""


@pytest.fixture
def shell(box):
    """Runs a script, and returns all that it printed."""

    def run(script, *more):
        options = ("--rm", "--network=none", f"--volume={RECIPES}:/recipe:ro", *more)
        return box.docker("run", *options, bases.cuda(box), "bash", "-ec", PRELUDE + script, check=False)

    return run


def last_line(text):
    return text.splitlines()[-1]


def test_a_named_version_replaces_the_bases_or_fails(shell):
    printed = shell("""
        package lib 1.0-1; package lib 2.0-1; package lib 3.0-1; held lib 2.0-1
        try() { apt-install.sh "$@" >/dev/null 2>&1 && pinned-packages.sh lib || echo refused; }
        try lib; try lib=9; try --or-newer lib=1.0-1; try --or-newer lib=2.0-1+other
        try lib=1.0-1; try --or-newer lib=3.0-1""")
    assert printed.split() == ["lib=2.0-1", "refused", "lib=2.0-1", "lib=2.0-1", "lib=1.0-1", "lib=3.0-1"]


@pytest.mark.parametrize(
    ("variable", "packages", "expected"),
    [
        ("", "", "2.27.3-1+cuda13.0"),
        ("2.31.2-1", "", "2.31.2-1+cuda13.4"),
        ("2.31.2", "", "2.31.2-1+cuda13.4"),
        ("", "libnccl2=2.32.3-1+cuda13.4", "2.32.3-1+cuda13.4"),
    ],
)
def test_torch_gets_the_nccl_that_was_asked_for(shell, variable, packages, expected):
    printed = shell(f"""
        nccl 2.27.3-1+cuda13.0 2.31.2-1+cuda12.9 2.31.2-1+cuda13.4 2.32.3-1+cuda13.4; held libnccl2 2.27.3-1+cuda13.0
        FEATURES=nccl NCCL_WANTED={variable} install-libraries.sh {packages}
        pinned-packages.sh 'libnccl.*' | xargs""")
    assert last_line(printed) == f"libnccl-dev={expected} libnccl2={expected}"


def test_another_nccl_than_the_tags_is_refused(shell):
    printed = shell(r"""
        printf '#define NCCL_%s\n' 'MAJOR 2' 'MINOR 27' 'PATCH 3' >/usr/include/nccl.h
        echo 'inline void ncclGetVersion(int*) {}' >>/usr/include/nccl.h; ar rc /usr/lib/libnccl.a
        touch pyproject.toml; pip_wheel=$(ls /usr/share/wheels/packaging-*)
        PYTHONPATH=$pip_wheel NCCL_WANTED=2.31.2-1 python /recipe/torch/preflight.py 'cuda nccl'""")
    assert last_line(printed).startswith("error: nccl-version is 2.31.2, but")
    assert last_line(printed).endswith("NCCL 2.27.3")


def test_cuda_13_2_gets_the_mended_compiler_and_libraries(shell):
    printed = shell("""
        for name in cuda-nvcc-13-2 cuda-nvrtc-13-2 libnvjitlink-13-2; do
            package $name 13.2.78-1; package $name 13.2.86-1
        done
        held cuda-nvcc-13-2 13.2.78-1; held libnvjitlink-13-2 13.2.78-1
        mend-nvcc.sh; pinned-packages.sh '.*-13-2' | xargs""")
    assert last_line(printed) == "cuda-nvcc-13-2=13.2.86-1 libnvjitlink-13-2=13.2.86-1"


def test_only_the_compilers_with_the_bug_are_refused(shell):
    printed = shell(r"""
        printf '#!/bin/sh\necho "Cuda compilation tools, release 0.0, V$V"\n' >nvcc; chmod +x nvcc
        for V in 12.6.85 12.8.61 12.9.86 13.0.88 13.2.78 13.2.86 13.3.33 13.10.1; do
            V=$V PATH=$PWD:$PATH check-nvcc.sh 2>/dev/null || echo $V
        done""")
    assert printed.split() == ["12.8.61", "12.9.86", "13.0.88", "13.2.78"]


def test_the_driver_is_never_listed_as_a_package(shell):
    printed = shell("""
        for pair in libcuda1:libcuda.so.1 libnvidia-ml1:libnvidia-ml.so.1 libcudart12:libcudart.so.12; do
            mkdir -p /content/usr/lib
            gcc -shared -x c /dev/null -Wl,-soname,${pair#*:} -o /content/usr/lib/${pair#*:}
            package ${pair%:*} 1; held ${pair%:*} 1
        done
        gcc -shared -Wl,--no-as-needed -l:libcuda.so.1 -l:libnvidia-ml.so.1 -l:libcudart.so.12 -o a.so
        python -m zipfile --create a.whl a.so; linked-packages.sh a.whl""")
    assert printed.split() == ["libc6", "libcudart12"]


@pytest.mark.parametrize("own_launcher", ["", "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"])
def test_a_cmake_extension_gets_a_new_compilers_object(shell, own_launcher):
    printed = shell(rf"""
        mkdir -p torch/utils torch-1.dist-info; echo -std=c++17 >torch/utils/cpp_extension.py
        touch torch-1.dist-info/RECORD; export PYTHONPATH=$PWD
        python -m zipfile --extract /usr/share/wheels/cmake-*.whl tools; chmod +x tools/cmake/data/bin/*
        python -m zipfile --extract /usr/share/wheels/ninja-*.whl tools; chmod +x tools/ninja-*/scripts/*
        PATH=$PWD/tools/cmake/data/bin:$(echo $PWD/tools/ninja-*/scripts):$PATH
        printf 'cmake_minimum_required(VERSION 3.20)\nproject(a CXX)\nadd_library(a OBJECT a.cpp)\n' >CMakeLists.txt
        echo 'int a;' >a.cpp
        for release in old new; do (
            printf '#!/bin/sh\nexec /usr/bin/g++ -Wa,--defsym,%s=1 "$@"\n' $release >/usr/local/bin/g++
            chmod +x /usr/local/bin/g++
            source /recipe/common/compile.sh; use_launcher
            rm -rf build; cmake -G Ninja -B build {own_launcher}; ninja -C build
        ) done
        nm --just-symbols build/CMakeFiles/a.dir/a.cpp.o | xargs""")
    assert last_line(printed) == "a new"


def test_what_the_assembler_includes_and_native_code_are_never_cached(shell):
    printed = shell("""
        source /recipe/common/compile.sh; echo '.include "v.inc"' >a.S; echo 'int a;' >a.c
        for name in old new; do echo "$name:" >v.inc; ccache gcc -c a.S; ccache gcc -march=native -c a.c -o b.o; done
        echo $(nm --just-symbols a.o) $(find /ccache -name '*R' 2>/dev/null | wc -l)""")
    assert last_line(printed) == "new 0"


# As Debian lays it out: the helpers are on the PATH that nvcc sets, and no variable names their folder.
WITHOUT_CICC_PATH = r"""
    cat >/usr/local/bin/nvcc <<'END'
#!/bin/bash
[[ $* == *--dryrun* ]] || exec /usr/local/cuda/bin/nvcc "$@"
/usr/local/cuda/bin/nvcc "$@" 2>&1 | sed "$EDIT" >&2
END
    chmod +x /usr/local/bin/nvcc; source /recipe/common/compile.sh; echo '__global__ void k() {}' >k.cu
"""


def test_an_nvcc_that_sets_no_cicc_path_is_cached(shell):
    printed = shell(f"""{WITHOUT_CICC_PATH}
        export EDIT='/CICC_PATH=/d' PATH=$PATH:/usr/local/cuda/nvvm/bin
        for _ in 1 2; do ccache /usr/local/bin/nvcc -c k.cu; done; ccache --print-stats""")
    assert "direct_cache_hit\t1" in printed
    assert "warning" not in printed


def test_a_compile_that_cannot_be_cached_says_so_and_a_link_does_not(shell):
    printed = shell(f"""{WITHOUT_CICC_PATH}
        export EDIT='s/CICC_PATH=.*/CICC_PATH=none/'
        ccache /usr/local/bin/nvcc -c k.cu; ccache /usr/local/bin/nvcc -shared k.o -o k.so || true; ls k.o""")
    assert printed.count("warning: this compile was not cached, since nvcc_digest.py could not run") == 1
    assert last_line(printed) == "k.o"


def test_a_requirements_file_is_read_as_pip_reads_it(shell):
    printed = shell(r"""
        python -m venv venv; PATH=$PWD/venv/bin:$PATH; unset PIP_FIND_LINKS
        mkdir -p project/more project/'my wheels'; cp /usr/share/wheels/{psutil,typing_ext}* project/'my wheels'
        printf '\xef\xbb\xbf--find-links "my wheels"\r\n-r more/b.txt  # why\r\ntorch>=2\r\n' >project/a.txt
        printf 'psutil \\\n  >=1\n--requirement=c.txt\n' >project/more/b.txt; echo typing-extensions >project/more/c.txt
        pip-install.sh project/a.txt; pip freeze | cut -d= -f1 | xargs""")
    assert last_line(printed) == "psutil typing_extensions"


@pytest.mark.parametrize(("verdict", "expected"), [("RUN", "tools --wheel a.whl"), ("SKIP", ""), (None, "")])
def test_ahead_of_time_kernels_are_added_where_the_source_has_them(shell, verdict, expected):
    source = f"""
        mkdir -p tools/native_aot .ci/pytorch
        echo 'install_cutlass_dsl() {{ echo tools; }}' >.ci/pytorch/common_utils.sh
        echo 'import sys; print(*["{verdict}"] if "--print-verdict" in sys.argv else sys.argv[1:])' \\
            >tools/native_aot/build_stage2.py
    """
    assert shell(f"{source if verdict else ''} add-kernels.sh a.whl; echo done").split() == [*expected.split(), "done"]


def test_the_real_triton_passes_the_probe_only_with_its_ptxas(shell):
    wheels = bases.wheels("--no-deps", "triton==3.2.0")
    printed = shell(
        """
        python -m zipfile --extract /wheels/*.whl .; chmod +x triton/backends/nvidia/bin/*
        python -m zipfile --extract /usr/share/wheels/setuptools-*.whl .; export PYTHONPATH=$PWD
        TRITON_CACHE_DIR=first python /recipe/triton/probe.py && echo passed
        rm triton/backends/nvidia/bin/ptxas; TRITON_CACHE_DIR=second python /recipe/triton/probe.py""",
        f"--volume={wheels}:/wheels:ro",
    )
    assert printed.startswith("passed")
    assert "Cannot find ptxas" in last_line(printed)
