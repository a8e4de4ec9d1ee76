"""Tar files, as layers and caches hold them."""

import gzip
import hashlib
import io
import tarfile

import zstandard

from nightly.contents.layers import Layer
from nightly.contents.packages import packages_in


class Link(str):
    kind = tarfile.SYMTYPE


class HardLink(str):
    kind = tarfile.LNKTYPE


def layer(files, media_type="tar+gzip", reads=None):
    """None stands for a folder."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member, data = tarfile.TarInfo(name), b""
            if content is None:
                member.type = tarfile.DIRTYPE
            elif isinstance(content, Link | HardLink):
                member.type, member.linkname = content.kind, str(content)
            else:
                data = content if isinstance(content, bytes) else content.encode()
                member.size, member.mode = len(data), 0o4755 if name.endswith(".sh") else 0o644
            archive.addfile(member, io.BytesIO(data))
    data = {"tar+gzip": gzip.compress, "tar+zstd": zstandard.compress, "tar": bytes}[media_type](packed.getvalue())

    def pieces():
        if reads is not None:
            reads.append(next(iter(files)))
        return (data[start : start + 1000] for start in range(0, len(data), 1000))

    return Layer(hashlib.sha256(data).hexdigest(), len(data), media_type, pieces)


def listed(state, *layers):
    return [f"{package.name}={package.version}" for package in packages_in(layers, state)]


def tar(path, files):
    with tarfile.open(path, "w") as archive:
        for time_, (name, content) in enumerate(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), time_
            archive.addfile(member, io.BytesIO(content))
    return path
