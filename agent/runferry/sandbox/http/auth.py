"""Who is calling, and whether GitHub would let them."""

import base64
import json
from functools import lru_cache

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from runferry.sandbox.http.wire import ApiError, Json, not_found
from runferry.sandbox.records import Account, Permissions, StoredRepository
from runferry.sandbox.world import ApiCaller, World

ANONYMOUS = ApiCaller("anonymous", Account(0, "anonymous", "User"), "anonymous", {})
JWT_SECONDS = 600
LAG_MESSAGES = {401: "Bad credentials", 403: "Resource not accessible by integration", 404: "Not Found"}
WRITING_ROLES = ("write", "maintain", "admin")


def authenticate(world: World, header: str | None) -> ApiCaller:
    if header is None:
        return ANONYMOUS
    scheme, _, token = header.partition(" ")
    if scheme.lower() == "basic":
        token = _password(token)
    elif scheme.lower() not in ("bearer", "token"):
        raise ApiError(401, "Bad credentials")
    if scheme.lower() == "bearer" and token.startswith("eyJ"):
        return _authenticate_app(world, token)
    caller = world.callers.get(token)
    if caller is None or caller.expires_at <= world.now():
        raise ApiError(401, "Bad credentials")
    if world.now() < caller.known_from:
        status = world.options.token_lag_status
        raise ApiError(status, LAG_MESSAGES[status])
    if caller.installation and caller.installation.suspended:
        raise ApiError(403, "This installation has been suspended")
    return caller


def authorize(caller: ApiCaller, repo: StoredRepository, scope: str, level: str) -> None:
    """Hides a private repository from outsiders. Its own tokens need the permission, public or not."""
    member = is_member(caller, repo)
    if repo.private and not member:
        raise not_found()
    if level == "read" and not member:
        return
    if caller is ANONYMOUS:
        raise ApiError(401, "Requires authentication")
    if caller.kind == "person":
        _authorize_person(repo.roles.get(caller.account.login), scope, level)
    elif not (member and grants(caller.permissions, scope, level)):
        headers = {"x-accepted-github-permissions": f"{scope}={level}"}
        raise ApiError(403, "Resource not accessible by integration", headers)


def is_member(caller: ApiCaller, repo: StoredRepository) -> bool:
    if caller.kind == "person":
        return caller.account.login in repo.roles
    if caller.installation and not (repo.installed and caller.installation.account is repo.owner):
        return False
    if caller.repository_ids is None:
        return caller.kind == "installation"
    return repo.id in caller.repository_ids


def grants(permissions: Permissions, scope: str, level: str) -> bool:
    return permissions.get(scope) in (level, "write")


def _authorize_person(role: str | None, scope: str, level: str) -> None:
    if level == "read" or scope == "issues":
        return
    if scope == "checks":
        raise ApiError(403, "You must authenticate via a GitHub App.")
    if role not in WRITING_ROLES:
        raise not_found()


def _password(basic: str) -> str:
    try:
        return base64.b64decode(basic).decode().partition(":")[2]
    except ValueError:
        raise ApiError(401, "Bad credentials") from None


def _authenticate_app(world: World, token: str) -> ApiCaller:
    claims, now = _verified_claims(token, world.app_key), world.now()
    issued, expires = claims.get("iat"), claims.get("exp")
    if str(claims.get("iss")) != str(world.app.id):
        raise ApiError(401, "A JSON web token could not be decoded")
    if not isinstance(issued, int) or issued > now:
        raise ApiError(
            401,
            "'Issued at' claim ('iat') must be an Integer representing the time"
            " that the assertion was issued",
        )
    if not isinstance(expires, int) or expires <= now:
        raise ApiError(
            401,
            "'Expiration time' claim ('exp') must be a numeric value representing the future time"
            " at which the assertion expires",
        )
    if expires > now + JWT_SECONDS:
        raise ApiError(401, "'Expiration time' claim ('exp') is too far in the future")
    return ApiCaller("app", world.app.bot, "app", {}, world.app)


@lru_cache(maxsize=256)
def _verified_claims(token: str, key: rsa.RSAPrivateKey) -> Json:
    try:
        return dict(json.loads(jwt.PyJWS().decode(token, key.public_key(), algorithms=["RS256"])))
    except (jwt.PyJWTError, ValueError, TypeError):
        raise ApiError(401, "A JSON web token could not be decoded") from None
