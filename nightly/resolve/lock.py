"""Fills in what a lock lacks: all sources at once, and the digests of bases."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future

from pydantic import ValidationError

from nightly.config.lock import VERSION, Lock, LockedSource
from nightly.config.model import Source
from nightly.config.values import git_ref
from nightly.resolve import upstream
from nightly.resolve.git import TIMEOUT
from nightly.store.registry import Repository
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.once import Once
from nightly.support.reference import Reference
from nightly.support.secrets import redact, without_credentials

Files = dict[str, str | NightlyError]


def with_sources(lock: Lock, sources: Mapping[str, Source], refs: Mapping[str, str]) -> Lock:
    """A source that cannot be resolved lands in `errors`, and does not stop the others."""
    read: Once[tuple[LockedSource, Files]] = Once()

    def resolve(name: str) -> tuple[LockedSource, Files]:
        source = sources[name]
        if not source.git:
            from nightly.resolve import index

            return index.resolve(source, refs.get(name, source.version)), {}
        ref = lock.sources[name].commit if name in lock.sources else refs.get(name, source.ref)
        if not ref and (pin := source.pinned_by):
            try:
                holder, files = read(pin.source, lambda: resolve(pin.source))
            except NightlyError:
                raise NightlyError(f"its pin is in {pin.source}, which could not be resolved") from None
            where = f"{pin.file} in {pin.source} {holder.short}"
            try:
                return _read_git(source, git_ref(_text(files[pin.file])), _pin_files(name, sources))
            except (ValueError, NightlyError) as error:
                raise NightlyError(f"cannot follow the pin {where}: {error}") from None
        return _read_git(source, ref or "HEAD", _pin_files(name, sources))

    def start(name: str) -> Future[tuple[LockedSource, Files]]:
        return stop.spawn(lambda: read(name, lambda: resolve(name)))

    locked, errors = dict(lock.sources), dict(lock.errors)
    for name, future in {name: start(name) for name in sources if name not in locked}.items():
        try:
            locked[name] = stop.result(future)[0]
            errors.pop(name, None)
        except (NightlyError, ValidationError) as error:
            errors[name] = redact(f"cannot resolve {name}: {error}")
    return lock.model_copy(update={"sources": locked, "errors": errors})


def _pin_files(name: str, sources: Mapping[str, Source]) -> list[str]:
    return [other.pinned_by.file for other in sources.values() if other.pinned_by and other.pinned_by.source == name]


def _text(content: str | NightlyError) -> str:
    if isinstance(content, NightlyError):
        raise content
    return content


def _read_git(source: Source, ref: str, pins: list[str]) -> tuple[LockedSource, Files]:
    paths = [source.version_file, *pins] if source.version_file else pins
    with upstream.clone(source.git or "") as git:
        commit = upstream.fetch(git, ref, upstream.TINY_BLOBS if paths else "--filter=tree:0", timeout=TIMEOUT)
        files = upstream.read_files(git, commit, paths)
    version = _text(files[source.version_file]) if source.version_file else None
    if version is not None and not VERSION.fullmatch(version):
        raise NightlyError(
            f"{source.version_file} at {commit[:7]} holds {version[:60]!r}, which is not one word like 1.2.0a0"
        )
    return LockedSource(git=without_credentials(source.git or ""), commit=commit, version=version), files


def with_engine_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Takes from the local engine the bases that no registry gave."""
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    found = {text: local for text in set(references) - set(lock.bases) if (local := EngineImages().id_of(text))}
    errors = {name: error for name, error in lock.errors.items() if name not in found}
    return lock.model_copy(update={"bases": lock.bases | found, "errors": errors})


def with_bases(lock: Lock, references: Iterable[str]) -> Lock:
    bases, errors = dict(lock.bases), dict(lock.errors)

    def look_up(text: str) -> None:
        reference = Reference.parse(text)
        try:
            digest = Repository(text).digest(reference.digest or reference.tag)
            if not digest:
                raise NightlyError(
                    f"no such image, or it is private; check the name and `docker login {reference.host}`"
                )
            bases[text] = digest
            errors.pop(text, None)
        except NightlyError as error:
            errors[text] = f"cannot look up the base {text}: {error}"

    stop.in_parallel(look_up, sorted(set(references) - set(bases)), width=32)
    return lock.model_copy(update={"bases": dict(sorted(bases.items())), "errors": errors})
