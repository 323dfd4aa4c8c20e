"""What GitHub's replies say about its rate limits."""

from dataclasses import dataclass

from runferry.github.transport import Response

DEFAULT_PAUSE_SECONDS = 60

# The description of the `queued` status by which the daemon tells clients that their requests must wait.
# A status is new content too, so one speaks for all that its repository posts in the next NOTICE_SECONDS.
CONTENT_NOTICE = "GitHub's limit on new content (500 an hour) leaves the daemon no room for more requests yet"
NOTICE_SECONDS = 900


@dataclass(frozen=True)
class Quota:
    """The hourly quota of one token, as a reply's headers give it."""

    limit: int
    remaining: int
    reset: float  # seconds since the epoch


def quota_of(response: Response) -> Quota | None:
    """None where limits are off, as on many Enterprise Servers."""
    try:
        return Quota(
            *(int(response.headers[f"x-ratelimit-{name}"]) for name in ("limit", "remaining", "reset"))
        )
    except (KeyError, ValueError):
        return None


def is_limited(response: Response) -> bool:
    """For REST. A GraphQL limit can also arrive as a 200: see `is_limit_error`."""
    if response.status == 403:
        return "retry-after" in response.headers or is_limit_error(response.message)
    return response.status == 429


def is_limit_error(text: str) -> bool:
    text = text.lower()
    return any(sign in text for sign in ("rate limit", "rate_limit", "submitted too quickly"))


def pause_seconds(response: Response, now: float) -> float:
    """How long to stay away after a reply that reported a limit."""
    retry_after = response.headers.get("retry-after", "")
    if retry_after.isdigit():
        return int(retry_after)
    quota = quota_of(response)
    if quota and quota.remaining == 0:
        return min(max(quota.reset - now, 0) + 1, 3600)
    return DEFAULT_PAUSE_SECONDS
