"""A C++ project shaped like pytorch, and the commits that arrive between nights."""

from dataclasses import dataclass
from pathlib import Path

from sandbox import Sandbox

# Of every 20 files, 15 compile alike in all cells, 4 differ by CUDA version, and 1 differs in every cell.
_KINDS = [*(["common", "cuda", "common", "common", "common"] * 4)[:-1], "cell"]
_FILES, _CACHE_BYTES = 100, 1e9
PADDING_BLOCK = 100_000

_HEADER = """\
#pragma once
#include <map>
#include <utility>
#include <vector>

extern long stamp, checksum;

template <int Unit, int Cuda = CUDA, int Nccl = NCCL> struct Sample {
  long key, weight;
  explicit Sample(long i) : key((i * Unit + Cuda) % (Nccl + 97)), weight(i * Cuda) {}
  bool operator<(const Sample& other) const { return key < other.key; }
};

template <class T> long reduce(long count) {
  std::vector<T> samples;
  for (long i = 0; i < count; ++i) samples.emplace_back(i);
  std::map<T, long> totals;
  for (const T& sample : samples) totals[sample] += sample.weight;
  return totals.begin()->second;
}

template <int Unit, int... Part> long reduce_parts(long count, std::integer_sequence<int, Part...>) {
  return (reduce<Sample<Unit * 100 + Part>>(count) + ...);
}
"""
# The number of parts sets how long a file takes to compile.
_UNIT = """\
#include "common.h"

static const long registered = [] {{
  checksum += reduce_parts<{unit}>(200 + {revision}, std::make_integer_sequence<int, 12>());
  return stamp += {revision} + CUDA + NCCL;
}}();
"""
# It reads every byte of every object, as the link of a real library does.
_MAIN = """\
#include <cstdio>

long stamp, checksum;
static char buffer[1 << 18];

int main(int count, char** objects) {
  long bytes = 0;
  for (int i = 1; i < count; ++i) {
    std::FILE* file = std::fopen(objects[i], "rb");
    while (long read = std::fread(buffer, 1, sizeof buffer, file)) bytes += read;
    std::fclose(file);
  }
  std::printf("%ld %ld\\n", stamp, bytes);
}
"""


@dataclass(frozen=True)
class Cell:
    """One CUDA version, with or without NCCL."""

    cuda: int
    nccl: int

    @property
    def name(self) -> str:
        return f"cuda{self.cuda}-nccl{self.nccl}"

    def defines(self, file: str) -> tuple[int, int]:
        """The values of CUDA and NCCL with which compile.sh compiles the file."""
        return self.cuda * (not file.endswith("-common.cpp")), self.nccl * file.endswith("-cell.cpp")


CELLS = [Cell(cuda, nccl) for cuda in (128, 130) for nccl in (0, 1)]


class Workload:
    """Every tool gets a repository of its own, with the same files and changes of the same make-up."""

    recipe = Path(__file__).with_name("recipe")

    def __init__(self, box: Sandbox, owner: str, scale: float) -> None:
        self.repo = box.repo(f"{owner}/source")
        count = max(1, round(_FILES * scale / len(_KINDS))) * len(_KINDS)
        self._units = [f"{number:04}-{_KINDS[number % len(_KINDS)]}.cpp" for number in range(count)]
        self._revisions = dict.fromkeys(self._units, 0)
        self._next = 0
        self.files = [*self._units, "main-common.cpp"]
        self.changed = self.files
        """The files that the last commit changed."""
        self.padding = max(1, round(_CACHE_BYTES * scale / PADDING_BLOCK / len(self.compiles(self.files))))
        self.args = {"PADDING": str(self.padding)}
        self.repo.commit({"common.h": _HEADER, "main-common.cpp": _MAIN, **self._sources(self._units)})

    def change(self, share: float) -> None:
        """Commits a change to this share of the files: to neighbours, as a change to one part's header reaches."""
        count = max(1, round(share * len(self._units)))
        self.changed = [self._units[(self._next + step) % len(self._units)] for step in range(count)]
        self._next += -(-count // len(_KINDS)) * len(_KINDS)
        for file in self.changed:
            self._revisions[file] += 1
        self.repo.commit(self._sources(self.changed))

    def compiles(self, files: list[str]) -> list[tuple[str, tuple[int, int]]]:
        """The distinct compiles of these files in all cells."""
        return sorted({(file, cell.defines(file)) for file in files for cell in CELLS})

    def object_bytes(self, files: list[str]) -> int:
        """The size of those compiles' objects, less the few kB of real code in each."""
        return len(self.compiles(files)) * self.padding * PADDING_BLOCK

    def is_right(self, cell: Cell, result: str) -> bool:
        """Says whether the program printed this when it was made of the newest commit's whole objects for the cell."""
        stamp, read = map(int, result.split())
        expected = sum(revision + sum(cell.defines(file)) for file, revision in self._revisions.items())
        return stamp == expected and read > len(self.files) * self.padding * PADDING_BLOCK

    def _sources(self, files: list[str]) -> dict[str, str]:
        return {file: _UNIT.format(unit=int(file[:4]), revision=self._revisions[file]) for file in files}
