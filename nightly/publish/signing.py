"""Signs a digest with cosign."""

import base64
import functools
import json
import os
import re
import shutil
from pathlib import Path

from nightly.registry.images import Images, RegistryImages, index_tag, signatures_of
from nightly.registry.repository import Repository
from nightly.support import process, secrets
from nightly.support.errors import NightlyError, TransientError
from nightly.support.retry import retrying
from nightly.support.stop import Once
from nightly.support.text import fingerprint, printable

_TIMEOUT = 240  # cosign gives up by itself after three minutes
_ANNOTATION = "nightly.signer"  # in what is signed; tells our signatures from those of another or an older key
_SIGNATURES = ("application/vnd.dev.cosign.simplesigning", "application/vnd.dev.sigstore.bundle")
# Where cosign finds an identity for keyless signing. Without one it would wait for a person with a browser.
_IDENTITY_VARIABLES = (
    *("ACTIONS_ID_TOKEN_REQUEST_URL", "SIGSTORE_ID_TOKEN", "COSIGN_IDENTITY_TOKEN"),
    *("BUILDKITE_AGENT_ACCESS_TOKEN", "GOOGLE_SERVICE_ACCOUNT_NAME", "SPIFFE_ENDPOINT_SOCKET"),
)
_LOG_VARIABLES = ("COSIGN_TLOG_UPLOAD", "COSIGN_SIGNING_CONFIG")
_IDENTITY_FILE = Path("/var/run/sigstore/cosign/oidc-token")
# cosign has one exit code for every failure, so only its words tell whether another try can help.
_TRANSIENT = re.compile(
    r"\b(408|429|50[0234])\b|rate limit|toomanyrequests|BLOB_UNKNOWN|timeout|deadline|no answer|connection re|\bEOF\b",
    re.IGNORECASE,
)


class Signer:
    """Signs with a key in any form that cosign's `--key` takes, or keyless if the key is None."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._names: Once[str] = Once()
        self._signed: Once[None] = Once()

    def check(self) -> str:
        """Raises an error unless cosign is there and can use the key. Returns a short name for the key."""
        return self._names((), self._identify)

    def sign(self, images: Images, image: str, digest: str) -> None:
        """Makes sure that the digest, and each platform's image in it, has this signer's signature."""
        assert isinstance(images, RegistryImages)
        repository = images.repository(image)
        # A policy may verify the part that a node pulls, and not the index.
        parts = [child["digest"] for child in repository.existing(digest).images]
        for part in (*parts, digest):
            attempt = functools.partial(self._sign, repository, part)
            self._signed((repository.name, part), functools.partial(retrying, attempt))

    def _identify(self) -> str:
        if not shutil.which("cosign"):
            raise NightlyError("`sign` needs cosign, which is not on PATH; install it, or under cron set PATH")
        if os.environ.get("COSIGN_REPOSITORY"):
            raise NightlyError("mirrors and prune need each signature beside its image; unset COSIGN_REPOSITORY")
        if not self._key:
            if not (any(map(os.environ.get, _IDENTITY_VARIABLES)) or _IDENTITY_FILE.exists()):
                raise NightlyError(
                    "keyless signing needs an identity token: give a GitHub job the permission `id-token: write`, "
                    "set SIGSTORE_ID_TOKEN, or name a key in sign.key"
                )
            return "keyless"
        for name in ("COSIGN_PASSWORD", self._key.partition("env://")[2]):
            secrets.register(os.environ.get(name, ""))
        code, output = process.capture(["cosign", "public-key", f"--key={self._key}"], _TIMEOUT)
        if code:
            raise NightlyError(
                f"cosign cannot use the key {secrets.redact(self._key)}: {_last_line(output)}. "
                "See sign.key, and COSIGN_PASSWORD for an encrypted key"
            )
        return fingerprint(output[output.find("-----BEGIN") :], 16)

    def _sign(self, repository: Repository, digest: str) -> None:
        name = self.check()
        if _is_signed_by(name, repository, digest):
            return
        command = ["cosign", "sign", "--yes", f"--annotations={_ANNOTATION}={name}"]
        # A workflow's unset variable arrives empty, and cosign would take it for set.
        env = {key: value for key, value in os.environ.items() if value or key not in _LOG_VARIABLES}
        if self._key:
            command.append(f"--key={self._key}")
            # The public transparency log is for ever, so a key's owner must ask for it, in cosign's own variables.
            if not any(env.get(key, "false").lower() not in ("false", "f", "0") for key in _LOG_VARIABLES):
                command.append("--tlog-upload=false")
                env = {key: value for key, value in env.items() if key not in _LOG_VARIABLES}
                env["COSIGN_USE_SIGNING_CONFIG"] = "false"  # as a flag, cosign 2 would refuse it
        code, output = process.capture([*command, f"{repository.name}@{digest}"], _TIMEOUT, env)
        if code:
            reason = _last_line(output)
            kind = TransientError if _TRANSIENT.search(reason) else NightlyError
            raise kind(f"cosign could not sign {repository.name}@{digest}: {reason}")


def _is_signed_by(name: str, repository: Repository, digest: str) -> bool:
    found = signatures_of(repository, digest)
    referrers = [repository.manifest(referrer["digest"]) for referrer in found.referrers]
    for manifest in filter(None, [found.tagged.get(f"{index_tag(digest)}.sig"), *referrers]):
        for layer in manifest.layers:
            if layer["mediaType"].startswith(_SIGNATURES) and _signer_in(repository.blob(layer["digest"])) == name:
                return True
    return False


def _signer_in(blob: bytes) -> object:
    """Reads our annotation from a cosign 3 bundle or a cosign 2 payload."""
    try:
        signed = json.loads(blob)
        if "dsseEnvelope" in signed:
            statement = json.loads(base64.b64decode(signed["dsseEnvelope"]["payload"]))
            return statement["subject"][0]["annotations"][_ANNOTATION]
        return signed["optional"][_ANNOTATION]
    except (LookupError, TypeError, ValueError):
        return None


def _last_line(output: str) -> str:
    return secrets.redact(printable(output.rpartition("\n")[2].removeprefix("error during command execution: ")))
