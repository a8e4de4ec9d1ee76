"""A hit that runs no preprocessor gives the object of a cold compile, with Debian's ccache and with the newest."""

import random

import pytest

from sandbox.host import programs
from sandbox.images import bases
from tests.helpers import ROOT

# `compile` prints how ccache answered, or "stale" if its object is not the compiler's own.
PRELUDE = r"""
exec 2>&1
source /recipe/compile.sh >/dev/null; mkdir /work; cd /work
put() { rm -rf "$1"; mkdir -p "$(dirname "$1")"; printf '%b\n' "$2" >"$1"; }
compile() {
    rm -f outcome; CCACHE_STATSLOG=outcome ccache g++ "$@" -c src/main.cpp -o warm.o
    g++ "$@" -c src/main.cpp -o cold.o
    cmp --silent warm.o cold.o || { echo stale; return; }
    grep -m1 -x -e direct_cache_hit -e preprocessed_cache_hit -e cache_miss outcome | cut -d_ -f1 | sed s/cache/miss/
}
put src/main.cpp '#include <lib/outer.h>\nint value = VALUE;'
put late/lib/outer.h '#include "inner.h"'
put late/inner.h '#define VALUE 1'
"""
SEARCH = "-Iearly -isystem system -Ilate"
ASKS = r"#if {}\n#define VALUE 2\n#else\n#define VALUE 1\n#endif"
# How each case begins, and an edit that changes the object though every header that was read stays as it is.
HIDDEN_EDITS = {
    "in an earlier folder": ("mkdir early", "put early/inner.h '#define VALUE 2'"),
    "in a folder that did not exist": ("", "put early/lib/outer.h '#define VALUE 2'"),
    "beside the file that includes it": ("", "put late/lib/inner.h '#define VALUE 2'"),
    "in the place of a folder": ("mkdir -p early/inner.h", "put early/inner.h '#define VALUE 2'"),
    "by a name that a macro makes": (
        r"put late/lib/outer.h '#define TEXT(name) #name\n#include TEXT(inner.h)'",
        "put early/inner.h '#define VALUE 2'",
    ),
    "that __has_include asks for": (f"put late/inner.h '{ASKS.format('__has_include(<new.h>)')}'", "put late/new.h ''"),
    "that it asks for through macros": (
        rf"put late/inner.h '#define HAS(name) __has_include(#name)\n{ASKS.format('HAS(new.h)')}'",
        "put late/new.h ''",
    ),
    "that it no longer finds": (
        f"put late/inner.h '{ASKS.format('__has_include(<old.h>)')}'; put late/old.h ''",
        "rm late/old.h",
    ),
    "that #pragma once took for another": (
        r"""put late/lib/outer.h '#include <inner.h>\n#include <twin.h>'
        put late/inner.h '#pragma once\n#define VALUE 1'
        cp --preserve late/inner.h late/twin.h""",
        r"put late/twin.h '#undef VALUE\n#define VALUE 2'",
    ),
    "in a changed base": (
        "mv late/inner.h /usr/include",
        "put /usr/local/include/inner.h '#define VALUE 2'",
    ),
    "behind a link that moves": (
        "rm late/inner.h; put /1/inner.h '#define VALUE 1'; put /2/inner.h '#define VALUE 2'; ln -s /1 system",
        "ln -sfn /2 system",
    ),
}


@pytest.fixture(params=["Debian's", "newest"])
def shell(box, request):
    """Runs a script in a new container, and gives the words that it printed."""
    options = ["--rm", "--network=none", f"--volume={ROOT}/dockerfiles/common:/recipe:ro"]
    first = ""
    if request.param == "newest":
        options.append(f"--volume={programs.from_conda('ccache').parent}:/newest:ro")
        first = "PATH=/newest/bin:$PATH"
    return lambda script: box.docker("run", *options, bases.cpu(box), "bash", "-ec", first + PRELUDE + script).split()


def test_a_new_header_is_seen_wherever_it_matters(shell):
    def case(start, edit):
        again = f"compile {SEARCH} >/dev/null; compile {SEARCH}"
        clean = "rm -rf /work/* /usr/include/inner.h /usr/local/include/inner.h"
        return f"\n({clean}; {PRELUDE[PRELUDE.index('put src') :]}\n{start}\n{again}; {edit}; compile {SEARCH})"

    said = iter(shell("".join(case(*steps) + "; rm -rf /ccache" for steps in HIDDEN_EDITS.values())))
    assert {name: (next(said), next(said)) for name in HIDDEN_EDITS} == dict.fromkeys(HIDDEN_EDITS, ("direct", "miss"))


def test_an_unrelated_header_costs_nothing_and_other_flags_only_the_preprocessor(shell):
    said = shell(f"""
        compile {SEARCH}; put late/new.h ''; put late/lib/new.h ''; put elsewhere/inner.h ''; compile {SEARCH}
        compile {SEARCH} -DUNUSED; compile {SEARCH} -DUNUSED""")
    assert said == ["miss", "direct", "preprocessed", "direct"]


def test_cells_with_other_headers_and_a_revert_all_hit_directly(shell):
    turn = f'for value in 1 2 3; do put late/inner.h "#define VALUE $value"; compile {SEARCH}; done\n'
    assert shell(turn * 2) == ["miss"] * 3 + ["direct"] * 3


def test_ccache_honours_the_salt(shell):
    """Without this, a note could not keep ccache from a stale hit."""
    said = shell(f"""
        unset CCACHE_NODIRECT COMPILE_SCRATCH
        for salt in one one two; do OBJC_INCLUDE_PATH=$salt compile {SEARCH}; done""")
    assert said == ["miss", "direct", "preprocessed"]


def test_a_damaged_note_costs_only_the_preprocessor(shell):
    said = shell(f"""
        compile {SEARCH}
        for file in /ccache/?/?/*; do ! head -n1 $file | grep -qxE '[0-9a-f]{{32}} ' || truncate --size 50 $file; done
        compile {SEARCH} 2>/dev/null; compile {SEARCH} 2>/dev/null""")
    assert said == ["miss", "preprocessed", "direct"]


def test_warm_equals_cold_over_a_series_of_headers_that_come_and_go(shell):
    dice = random.Random(33)
    names, folders = ["a.h", "b.h", "sub/a.h", "sub/c.h"], ["src", "early", "build/generated", "/usr/local/include"]
    search = "-Iearly -Ibuild/generated"

    def header(number):
        name = dice.choice(names)
        wanted = dice.choice([f"<{name}>", f'"{name}"'])
        return rf"#pragma once\nint value{number};\n#if __has_include({wanted})\n#include {wanted}\n#endif"

    main = "".join(rf'#if __has_include("{name}")\n#include "{name}"\n#endif\n' for name in names[:3])
    steps = [f"put src/main.cpp '{main}'"]
    for number in range(80):
        path = f"{dice.choice(folders)}/{dice.choice(names)}"
        steps += [dice.choice([f"put {path} '{header(number)}'", f"rm -f {path}"]), f"compile {search}"]
    said = shell("\n".join(steps))
    assert len(said) == 80 and "stale" not in said
    assert min(said.count("direct"), said.count("miss")) >= 15
