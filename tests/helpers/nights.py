"""Short ways to run a project in memory, and to look at what it published."""

import re
from datetime import UTC, datetime, timedelta

from sandbox.fakes.memory.upstreams import commit_id


def lock(project, day, version=None):
    """The lock of that day of January 2026. Unless told otherwise, the upstream has moved each day."""
    return project.lock(datetime(2025, 12, 31, 5, tzinfo=UTC) + timedelta(days=day), {"up": version or day})


def night(project, day, version=None, **options):
    """Runs a night, and gives its results by CELL/IMAGE."""
    record = project.run(lock(project, day, version), **options)
    return {f"{result.cell}/{result.image}": result for result in record.images}


def statuses(results):
    return {name: result.status for name, result in results.items()}


def public_tags(project, image):
    return {tag: digest for tag, digest in project.registry.tags[image].items() if not tag.startswith("nightly-key-")}


def interrupted_by(project, request, action):
    """A store whose first request of that method, repository and tag takes so long that `action` runs meanwhile."""
    pending = [action]

    def network(*made):
        if re.fullmatch(request, " ".join(made)) and pending:
            pending.pop()()

    return project.registry.store(network)


def order_of(project, image, tag):
    return project.engine.built[public_tags(project, image)[tag]]


def made_of(project, image, tag="v-1"):
    """The number of the commit that a tag's image has, and the generations of it and its parent."""
    order = order_of(project, image, tag)
    number = next(n for n in range(99) if commit_id("up", n) == order.build.inputs.sources["up"].commit)
    return number, order.cache_bust, *(project.engine.built[one.digest].cache_bust for one in order.parents.values())


def share_app(project):
    del project.config["images"]["app"]["args"]
