from nightly.contents.recorded import image_to_export, recorded_image, recorded_images
from tests.helpers.nights import night, statuses


def test_an_image_without_checks_is_exported_from_the_last_night_that_proved_it(project):
    del project.config["images"]["app"]["checks"]
    first = night(project, 1)
    project.engine.passes = lambda order, check: False
    assert statuses(night(project, 2, cell="v-1")) == {"v-1/app": "built", "v-1/child": "rejected"}
    records = project.registry.store().records
    images = recorded_images(records, project.history(), "v-1", None, "app")
    assert image_to_export(images, records, project.history(), None).digest == first["v-1/app"].digest


def test_a_dated_tag_is_looked_for_in_its_own_night_first(project):
    first = night(project, 1)["v-1/app"]
    night(project, 2, version=1), night(project, 3)
    asked = []
    store = project.registry.store(lambda method, repository, tag: asked.append(tag))
    found = recorded_image(store, ["app"], "app:v-1-26010105")
    assert (found.night, found.digest) == ("26010105", first.digest)
    assert not [name for name in asked if "26010205" in name or "26010305" in name]
