"""The issuer of Actions' OIDC tokens: where a job asks for one, and where its reader gets the key."""

from jwt.algorithms import RSAAlgorithm

from runferry.sandbox.http.routing import SITE, Call
from runferry.sandbox.http.wire import ApiError, HttpResponse, reply
from runferry.sandbox.workflows import OIDC_KEY_ID


@SITE.add("GET /_services/token/.well-known/openid-configuration")
def get_oidc_configuration(call: Call) -> HttpResponse:
    issuer = call.world.issuer
    return reply(
        {
            "issuer": issuer,
            "jwks_uri": f"{issuer}/.well-known/jwks",
            "subject_types_supported": ["public", "pairwise"],
            "response_types_supported": ["id_token"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "scopes_supported": ["openid"],
        }
    )


@SITE.add("GET /_services/token/.well-known/jwks")
def get_oidc_keys(call: Call) -> HttpResponse:
    key = RSAAlgorithm.to_jwk(call.world.oidc_key.public_key(), as_dict=True)
    return reply({"keys": [key | {"kid": OIDC_KEY_ID, "alg": "RS256", "use": "sig"}]})


@SITE.add("GET /_services/token/runs/{run_id}/jobs/{job_id}")
def get_oidc_token(call: Call) -> HttpResponse:
    job = call.lookup({job.id: job for job in call.lookup(call.world.runs, "run_id").jobs}, "job_id")
    scheme, _, token = call.request.headers.get("authorization", "").partition(" ")
    known = scheme.lower() == "bearer" and token == job.oidc_request_token
    if not known or job.caller.expires_at <= call.world.now():
        raise ApiError(401, "Bad credentials")
    return reply({"value": job.oidc_token(call.query.get("audience"))})
