from nightly.contents.recorded import image_to_export, recorded_images
from tests.helpers.nights import night, statuses


def test_an_image_without_checks_is_exported_from_the_last_night_that_proved_it(project):
    del project.config["images"]["app"]["checks"]
    first = night(project, 1)
    project.engine.passes = lambda order, check: False
    assert statuses(night(project, 2, cell="v-1")) == {"v-1/app": "built", "v-1/child": "rejected"}
    records = project.registry.store().records
    images = recorded_images(records, project.history(), "v-1", None, "app")
    assert image_to_export(images, records, project.history(), None).digest == first["v-1/app"].digest
