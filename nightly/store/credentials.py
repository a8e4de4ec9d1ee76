"""Registry credentials, from where Docker itself keeps them."""

import json
import os
from typing import NamedTuple

from nightly.support import secrets, stop
from nightly.support.errors import NightlyError

HELPER_TIMEOUT = 60


class Login(NamedTuple):
    username: str
    password: str
    identity_token: str


def find_login(host: str) -> Login | None:
    from docker import auth, errors

    def ask() -> dict[str, str]:
        inline = os.environ.get("DOCKER_AUTH_CONFIG")
        found = auth.AuthConfig({"auths": auth.parse_auth(json.loads(inline).get("auths", {}))}) if inline else None
        entry = (found and found.resolve_authconfig(host)) or auth.load_config().resolve_authconfig(host)
        return {key.lower(): value for key, value in (entry or {}).items()}

    try:
        entry = stop.result(stop.spawn(ask), HELPER_TIMEOUT)
    except TimeoutError:
        raise NightlyError(f"Docker's credential helper for {host} gave no answer in {HELPER_TIMEOUT} s") from None
    except (errors.DockerException, ValueError, KeyError, AttributeError) as error:
        raise NightlyError(
            f"cannot read Docker's credentials for {host}: {error}. A credential helper must be on PATH, under cron too"
        ) from None
    login = Login(entry.get("username") or "", entry.get("password") or "", entry.get("identitytoken") or "")
    secrets.register(login.password)
    secrets.register(login.identity_token)
    return login if any(login) else None
