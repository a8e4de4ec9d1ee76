"""Two C++ projects, one pinned by the other, and the commits that arrive between nights."""

from dataclasses import dataclass

from sandbox import Sandbox

PIN = "triton.txt"
_TORCH_FILES, _TRITON_FILES = 80, 20

_HEADER = """\
#pragma once
#include <algorithm>
#include <map>
#include <vector>

constexpr long header_revision = {revision};
extern long revisions, checksum;

// The cell's flags are template arguments, so no two cells compile the same code.
template <int Unit, int Cuda = CUDA, int Os = OS> struct Sample {{
  long key, weight;
  explicit Sample(long i) : key((i * Unit + Cuda) % (Os + 97)), weight(i * Cuda + header_revision) {{}}
  bool operator<(const Sample& other) const {{ return key < other.key; }}
}};

template <class T> long reduce(long count) {{
  std::vector<T> samples;
  for (long i = 0; i < count; ++i) samples.emplace_back(i);
  std::sort(samples.begin(), samples.end(), [](const T& a, const T& b) {{ return a.weight > b.weight; }});
  std::stable_sort(samples.begin(), samples.end());
  std::map<T, long> totals;
  for (const T& sample : samples) totals[sample] += sample.weight;
  return totals.begin()->second;
}}
"""
_UNIT = """\
#include "common.h"

static const long registered = [] {{
  checksum += reduce<Sample<{unit}>>(200 + {revision});
  return revisions += {revision} + header_revision;
}}();
"""
_MAIN = """\
#include <cstdio>

long revisions, checksum;
int main() { std::printf("%d %d %ld\\n", OS, CUDA, revisions); }
"""


@dataclass(frozen=True)
class Cell:
    os: int
    cuda: int

    @property
    def name(self) -> str:
        return f"cuda{self.cuda}-os{self.os}"


CELLS = [Cell(os, cuda) for os in (22, 24) for cuda in (128, 130)]


class Workload:
    """Every tool gets repositories of its own, with the same files and the same changes."""

    def __init__(self, box: Sandbox, owner: str, scale: float) -> None:
        self.torch, self.triton = box.repo(f"{owner}/torch"), box.repo(f"{owner}/triton")
        self._units, triton_units = (max(1, round(files * scale)) for files in (_TORCH_FILES, _TRITON_FILES))
        self._step = max(1, round((self._units + triton_units) * 0.02))
        self._changed = self._header = 0
        pin = self.triton.commit(_project(triton_units))
        self.torch.commit(_project(self._units) | {PIN: f"{pin}\n", "version.txt": "1.0\n"})

    def change_sources(self) -> None:
        """Change 2% of the source files of the two projects together, all of them in torch."""
        edits = (divmod(self._changed + i, self._units) for i in range(self._step))
        self.torch.commit({f"unit{unit}.cpp": _UNIT.format(unit=unit, revision=lap + 1) for lap, unit in edits})
        self._changed += self._step

    def change_header(self) -> None:
        self._header += 1
        self.torch.commit({"common.h": _HEADER.format(revision=self._header)})

    def expected_output(self, cell: Cell) -> str:
        """What torch prints when it was compiled from the newest commit, for this cell."""
        return f"{cell.os} {cell.cuda} {self._changed + self._header * self._units}"


def _project(units: int) -> dict[str, str]:
    files = {f"unit{unit}.cpp": _UNIT.format(unit=unit, revision=0) for unit in range(units)}
    return files | {"common.h": _HEADER.format(revision=0), "main.cpp": _MAIN}
