"""GitHub's routes, one module for each family. Importing this package registers them, in this order."""

from runferry.sandbox.routes import (  # noqa: F401
    actions,
    apps,
    checks,
    contents,
    deployments,
    git,
    graphql,
    issues,
    page,
    repos,
)
