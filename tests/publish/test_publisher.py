from nightly.support.errors import NightlyError
from tests.helpers.nights import night, public_tags


def test_an_older_night_gets_its_dated_tags_but_no_moving_tag(project):
    newer, older = night(project, 2)["v-1/app"], night(project, 1)["v-1/app"]
    tags = public_tags(project, "app")
    assert (tags["v-1"], tags["v-1-26010105"], older.moving_tags) == (newer.digest, older.digest, [])


def test_a_tag_that_cannot_be_written_fails_the_job_and_keeps_the_build(project):
    def network(method, repository, tag):
        if (method, repository, tag) == ("PUT", "app", "v-1"):
            raise NightlyError("refused")

    failed = night(project, 1, store=project.registry.store(network))["v-1/app"]
    assert (failed.status, failed.reason, failed.tags) == (
        "failed",
        "refused",
        ["registry.invalid/ml/app:v-1-26010105"],
    )
    finished = night(project, 1)["v-1/app"]
    assert (finished.status, finished.digest) == ("reused", failed.digest)
