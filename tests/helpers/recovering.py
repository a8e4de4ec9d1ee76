"""Nights with recovery, on real git repositories and on a registry and an engine in memory.

A file in a repository says what is wrong with a commit: `IMAGE.breaks` fails that image's build, and `IMAGE.bug` its
check.
"""

from datetime import UTC, datetime, timedelta

from nightly.attempt.model import Options
from nightly.night.context import REAL
from nightly.night.locking import resolve_lock
from nightly.night.night import run_night
from nightly.night.request import LockChoice, Request, Selection
from nightly.night.workspace import Workspace
from sandbox.fakes.memory.project import Silent
from sandbox.services.gitserver import Repo


class Recovering:
    """The cells v-1 and v-2 each build `app` from `torch` and `vision`, and `child` from `extra` on top of it."""

    def __init__(self, project, git_url, git_folder):
        self.project, self.config, self.engine = project, project.config, project.engine
        self._git_url, self._git_folder = git_url, git_folder
        self.files, self.repos, self.builds = {}, {}, []
        self.config["sources"].clear()
        self.add_source("torch", "app"), self.add_source("vision", "app"), self.add_source("extra", "child")
        self.config["recover"] = {"hold": "7d"}
        self.engine.compiles = lambda order: self.builds.append(order) or not self.has(order.build, "breaks")
        self.engine.passes = lambda order, check: not self.has(order.job.build, "bug")
        self.day = 0

    def add_source(self, name, image, **settings):
        self.repos[name] = Repo(self._git_folder / name, f"{self._git_url}/{name}")
        self.repos[name].create()
        self.config["sources"][name] = {"git": self.repos[name].url, **settings}
        used = [other for other in self.config["images"][image].get("sources", []) if other in self.repos]
        self.config["images"][image]["sources"] = [*used, name]
        self.write_dockerfile(image)
        return self.commit(name)

    def write_dockerfile(self, image, more=""):
        settings = self.config["images"][image]
        copies = "".join(f"COPY --from={name} / /\n" for name in settings["sources"])
        text = f"FROM {settings.get('needs', ['scratch'])[0]}\n{copies}{more}"
        (self.project.folder / "context" / image).write_text(text)
        (self.project.folder / "context/.dockerignore").write_text("*\n")

    def commit(self, source, add=None, remove=None, message="change", files=None):
        repo = self.repos[source]
        changes = {"noise": str(len(self.files)), **({add: ""} if add else {}), **({remove: None} if remove else {})}
        commit = repo.commit(changes | (files or {}), message)
        self.files[commit] = {path.name for path in repo.path.iterdir()}
        return commit

    def has(self, build, fault):
        return any(f"{build.name}.{fault}" in self.files[source.commit] for source in build.inputs.sources.values())

    @property
    def date(self):
        return (datetime(2025, 12, 31, 5, tzinfo=UTC) + timedelta(days=self.day)).isoformat()

    def night(self, **options):
        """Runs the next day's night."""
        self.day += 1
        return self.build(LockChoice(date=self.date), **options)

    def resolve(self):
        """Starts the next day as the workflow does, and gives the choice of its lock."""
        self.day += 1
        path = self.project.folder / "lock.json"
        resolve_lock(self.space(), LockChoice(date=self.date, output=path))
        return LockChoice(file=path)

    def space(self, scope="", network=lambda *_: None):
        self.project.planner  # noqa: B018 - it writes the configuration
        space = Workspace([self.project.folder / "nightly.yml"], self.project.state.folder)
        space.store = self.project.registry.store(network, scope)
        return space

    def build(self, lock=None, scope="", force=False, rebaseline=False, network=lambda *_: None, **selection):
        """Runs `nightly build`. `builds` then lists what it compiled."""
        self.builds.clear()
        request = Request(Selection(**selection), lock or LockChoice(), Options(force=force, rebaseline=rebaseline))
        return run_night(self.space(scope, network), request, Silent(), outside=self.outside)

    @property
    def outside(self):
        return REAL._replace(make_engine=self.engine)

    def stored(self):
        """The newest night, as `status` would read it."""
        return self.project.history(1).nights[0]

    def commits_in(self, image, tag):
        """The commits of the image that a tag names."""
        order = self.engine.built[self.project.registry.tags[image][tag]]
        return {name: source.commit for name, source in order.build.inputs.sources.items()}


def by_name(record):
    return {f"{result.cell}/{result.image}": result for result in record.images}


def all_good(record):
    return all(result.good for result in record.images)


def holds(record, job="v-1/app"):
    return {name: hold.commit for name, hold in by_name(record)[job].held.items()}


def said(record, text):
    return any(text in warning for warning in record.warnings)


def one_cell(lab):
    lab.config["variants"]["v"]["matrix"]["n"] = [1]
