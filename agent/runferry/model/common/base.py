"""What the models share."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict

Json = dict[str, Any]

Clock = Callable[[], float]
"""Seconds since the epoch. Handed in, so that the daemon can run on virtual time."""


class Value(BaseModel):
    """Immutable data that is stored or sent as JSON. A new field needs a default: old JSON lacks it."""

    model_config = ConfigDict(frozen=True)


class ConfigSection(BaseModel):
    """A table of the operator's config, which takes no unknown key."""

    model_config = ConfigDict(frozen=True, extra="forbid")
