"""Short ways to run a project in memory, and to look at what it published."""

from datetime import UTC, datetime, timedelta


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
