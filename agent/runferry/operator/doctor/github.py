"""The way to GitHub, and the App: proxy, clock, key and the issuer of workflows' tokens."""

import time
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime

from yarl import URL

from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.github.api import Api
from runferry.github.auth import load_app_key
from runferry.github.errors import RejectedError
from runferry.github.transport import API_HEADERS, Response, Transport, open_transport, proxy_for
from runferry.model.config.sections import Config
from runferry.operator.app import site_of
from runferry.operator.doctor import repositories
from runferry.targets.interface import Diagnosis
from runferry.trust.oidc import issuer_of

MAX_SKEW_SECONDS = 30  # tokens and accept-by times allow 60


async def diagnose(config: Config) -> AsyncIterator[Diagnosis]:
    """Each step needs those before it."""
    try:
        async with open_transport(config.github.ca_file) as transport:
            async for diagnosis in _in_order(config, transport):
                yield diagnosis
    except InputError as error:
        yield Diagnosis("CA file", "failure", str(error), "Correct `ca_file` in [github].")
    except RunferryError as error:
        yield Diagnosis("GitHub", "failure", str(error), "Try again, and look at GitHub's status page.")


async def _in_order(config: Config, transport: Transport) -> AsyncIterator[Diagnosis]:
    url = config.github.api_url.rstrip("/")
    try:
        response = await transport.send("GET", f"{url}/rate_limit", API_HEADERS)
    except UnavailableError as error:
        yield _unreachable(url, error)
        return
    yield Diagnosis("connection", "ok", f"{url} answers{_by_way_of(url)}")
    yield _clock(response)
    yield await _issuer(config, transport)
    try:
        api = Api(config.github, load_app_key(config.github.private_key_file), transport, time.time)
        app = (await api.as_app("GET", "/app")).json()
    except InputError as error:
        fix = 'Press "Generate a private key" on the App\'s settings page, and put the file there.'
        yield Diagnosis("App key", "failure", str(error), fix)
    except RejectedError as error:
        fix = f"Check `api_url`, and that `app_id` and the key are of one App in the settings at {site_of(url)}."
        yield Diagnosis("App", "failure", str(error), fix)
    else:
        yield Diagnosis("App", "ok", f"The key is that of {app['slug']} ({app['id']})")
        async for diagnosis in repositories.diagnose(config, api, f"{app['html_url']}/installations/new"):
            yield diagnosis


def _by_way_of(url: str) -> str:
    proxy = proxy_for(url)
    return f" through the proxy {URL(proxy).with_user(None)}" if proxy else ""


def _unreachable(url: str, error: UnavailableError) -> Diagnosis:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Diagnosis("connection", "failure", str(error), "Set `ca_file` in [github] to your site's CA.")
    if proxy_for(url):
        fix = "Correct HTTPS_PROXY, or name the host in NO_PROXY: here, and in the unit's `environment` file."
        return Diagnosis("proxy", "failure", f"No answer{_by_way_of(url)}: {error}", fix)
    fix = "Check `api_url`. If this host needs a proxy, set HTTPS_PROXY: here, and in the unit's `environment` file."
    return Diagnosis("connection", "failure", str(error), fix)


def _clock(response: Response) -> Diagnosis:
    try:
        ahead = time.time() - parsedate_to_datetime(response.headers.get("date", "")).timestamp()
    except ValueError:
        return Diagnosis("clock", "warning", "GitHub's reply has no date to compare with", "Check `api_url`.")
    if abs(ahead) <= MAX_SKEW_SECONDS:
        return Diagnosis("clock", "ok", f"Within {MAX_SKEW_SECONDS} s of GitHub's")
    detail = (
        f"It is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} GitHub's, so tokens get refused"
    )
    return Diagnosis("clock", "failure", detail, "Ask an admin to turn on NTP: timedatectl set-ntp true")


async def _issuer(config: Config, transport: Transport) -> Diagnosis:
    issuer = issuer_of(config.github)
    try:
        response = await transport.send("GET", f"{issuer}/.well-known/openid-configuration", {})
        if response.status == 200 and "jwks_uri" in response.json():
            return Diagnosis("OIDC issuer", "ok", f"{issuer} answers")
        detail = f"{issuer} answered {response.status}, and names no signing keys"
    except UnavailableError as error:
        detail = str(error)
    fix = f"No workflow's request can be verified. Allow {URL(issuer).host} in the firewall, or set `oidc_issuer`."
    return Diagnosis("OIDC issuer", "failure", detail, fix)
