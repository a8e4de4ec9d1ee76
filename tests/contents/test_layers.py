import tracemalloc

import pytest

from nightly.contents.export import export
from nightly.support.state import State
from tests.helpers.layers import layer, listed


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")


@pytest.mark.parametrize("media_type", ["tar+gzip", "tar+zstd"])
def test_memory_does_not_grow_with_a_layer(state, tmp_path, media_type):
    big = layer({"w/big": bytes(40 << 20)}, media_type)
    tracemalloc.start()
    listed(state, big)
    [file] = export([big], "/w", tmp_path / "out", state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert file.size == 40 << 20 and peak < 10 << 20
