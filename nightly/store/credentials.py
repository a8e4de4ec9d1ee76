"""Registry credentials, from where Docker itself keeps them."""

import json
import os
from typing import Any, NamedTuple

from nightly.support import secrets, stop
from nightly.support.errors import NightlyError

HELPER_TIMEOUT = 60


class Login(NamedTuple):
    """A user name and password, or an identity token, for one registry."""

    username: str
    password: str
    identity_token: str


def find_login(host: str) -> Login | None:
    """Returns the login that Docker would use for this registry right now, or None if it has none."""
    from docker import auth, errors
    from docker.utils.config import load_general_config

    def look_in(settings: dict[str, Any]) -> Any:
        # The SDK drops an entry with a plain username and password, which Docker accepts.
        written = settings.get("auths") or {}
        auths = {name: parsed or written[name] for name, parsed in auth.parse_auth(written).items()}
        return auth.AuthConfig(settings | {"auths": auths}).resolve_authconfig(host)

    def ask() -> dict[str, str]:
        entry = look_in(json.loads(os.environ.get("DOCKER_AUTH_CONFIG") or "{}")) or look_in(load_general_config())
        return {key.lower(): value for key, value in (entry or {}).items()}

    try:
        entry = stop.result(stop.spawn(ask), HELPER_TIMEOUT)
    except TimeoutError:
        raise NightlyError(f"Docker's credential helper for {host} gave no answer in {HELPER_TIMEOUT} s") from None
    except (errors.DockerException, ValueError, KeyError, AttributeError, TypeError) as error:
        raise NightlyError(
            f"cannot read Docker's credentials for {host}: {error}. A credential helper must be on PATH, under cron too"
        ) from None
    login = Login(entry.get("username") or "", entry.get("password") or "", entry.get("identitytoken") or "")
    secrets.register(login.password)
    secrets.register(login.identity_token)
    return login if any(login) else None
