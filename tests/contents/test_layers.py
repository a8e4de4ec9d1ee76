import tracemalloc

import pytest

from nightly.contents.export import export
from nightly.contents.layers import image_to_export, recorded_images
from nightly.support.state import State
from tests.helpers.layers import layer, listed
from tests.helpers.nights import night, statuses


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


def test_an_image_without_checks_is_exported_from_the_last_night_that_proved_it(project):
    del project.config["images"]["app"]["checks"]
    first = night(project, 1)
    project.engine.passes = lambda order, check: False
    assert statuses(night(project, 2, cell="v-1")) == {"v-1/app": "built", "v-1/child": "rejected"}
    records = project.registry.store().records
    images = recorded_images(records, project.history(), "v-1", None, "app")
    assert image_to_export(images, records, project.history(), None).digest == first["v-1/app"].digest
