import pytest

from nightly.plan import recipe
from tests.helpers.planning import planner

UP = {"up": {"git": "git://example.invalid/up"}}


@pytest.fixture(autouse=True)
def _an_engine_without_images(monkeypatch):
    monkeypatch.setattr(recipe, "_in_engine", lambda _: False)


@pytest.fixture
def job(tmp_path):
    def of(dockerfile="FROM base\n", top=None, **image):
        config = {"sources": UP, "images": {"app": {"context": "app", **image}}, **(top or {})}
        return next(iter(planner(tmp_path, config, dockerfile).offline().jobs.values()))

    return of
