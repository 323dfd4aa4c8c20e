"""GitHub's limits, and a switch for each behaviour that GitHub leaves unsaid.

The defaults are the documented values and the likeliest reading. All may be changed while running.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Options:
    """The settings of one sandbox."""

    enterprise: bool = False  # /api/v3, /api/graphql, and no check_run_id claim
    latency_seconds: float = 0.0  # half before a request takes effect, half after

    installation_token_seconds: float = 3600
    oidc_token_seconds: float = 300

    requests_per_hour: int = 5000  # an installation or a person; GraphQL has as many points
    workflow_requests_per_hour: int = 1000  # GITHUB_TOKEN, for each repository
    anonymous_requests_per_hour: int = 60
    rest_points_per_minute: int = 900
    graphql_points_per_minute: int = 2000
    cpu_seconds_per_minute: float = 90
    graphql_cpu_seconds_per_minute: float = 60
    concurrent_requests: int = 100
    content_per_minute: int = 80
    content_per_hour: int = 500

    # What only users report, or nobody says.
    cpu_seconds_per_operation: float = 0.02  # a REST call, or one field of a GraphQL request
    latency_is_cpu: bool = False  # a call takes at least `latency_seconds` of GitHub's CPU
    checks_are_content: bool = True  # creating a check or a deployment status
    every_write_is_content: bool = False
    limit_status: int = 403  # or 429
    send_retry_after: bool = True
    payload_bytes: int = 65_535
    payload_as_string: bool = False
    newest_first: bool = True  # lists of deployments and of their statuses
    status_bumps_deployment: bool = True  # its updated_at, and so the list's ETag
    list_lag_seconds: float = 0.0  # how long a new item is missing from lists
    check_lag_seconds: float = 0.0  # how long a new check answers 404
    token_lag_seconds: float = 0.0  # how long a new installation token is refused, by the API and by git
    token_lag_status: int = 404  # or 401 or 403
    mutations_carried_out: int = 100  # those after them in a request fail with RESOURCE_LIMITS_EXCEEDED
    mutations_for_502: int = 40  # a request with this many is carried out, then answered with 502
