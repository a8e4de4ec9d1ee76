"""Writes to a repository as a night does, and removes what it wrote."""

from nightly.store.documents import RegistryDocuments
from nightly.store.registry import DeletionRefused, Repository
from nightly.support.errors import NightlyError

TAG = "nightly-doctor"
_FIRST, _SECOND = b'{"format": 1, "write": 1}', b'{"format": 1, "write": 2}'


def try_writing(repository: Repository, moves_tags: bool, is_public: bool) -> str:
    """Pushes a tiny manifest, tags it and reads it back. Raises where a night would fail, and else returns a remark.

    With `moves_tags` the tag is then moved. A repository that `is_public` gets no tag that could not be deleted.
    """
    documents = RegistryDocuments(repository)
    repository.check_push_access()
    written = [documents.upload(TAG, content) for content in ([_FIRST, _SECOND] if moves_tags else [_FIRST])]
    digests = [manifest.digest for manifest in written]
    if is_public:
        repository.put_manifest(digests[0], written[0])
        if remark := _delete(repository, digests[:1]):
            return remark
    try:
        for manifest in written:
            repository.put_manifest(TAG, manifest)
        if documents.get(TAG) not in (_FIRST, _SECOND):  # either, since another doctor may be at work
            raise NightlyError(f"{repository.name} takes a write, but does not give it back; may this login pull?")
    finally:
        remark = _delete(repository, digests)
    return remark


def _delete(repository: Repository, digests: list[str]) -> str:
    try:
        for digest in digests:
            repository.delete(digest)
    except DeletionRefused as refusal:
        return f"; a tiny test manifest stays, as {refusal}"
    return ""
