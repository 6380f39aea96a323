"""Keep a log's credentials out of its explanation, which people paste into tickets."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from ..store.secrets import (
    SHORTEST_SECRET,
    reads_as_words,
    redact,
    secrets_in_environment,
    secrets_in_text,
)
from .explanation import Explanation


def secrets_in(passages: Iterable[str]) -> set[str]:
    """Return the environment's secrets, and those that the log names and may also quote bare."""
    named = secrets_in_text("\n".join(passages))
    long = {value for value in named if len(value) >= SHORTEST_SECRET and not reads_as_words(value)}
    return long | secrets_in_environment()


def without_secrets(explanation: Explanation, secrets: set[str]) -> Explanation:
    """Return the explanation without these secrets, and any that its quotations show by name or shape."""
    redacted: Explanation = _redacted(explanation, secrets)
    return redacted


def _redacted(value: Any, secrets: set[str], field: str = "") -> Any:
    if field == "capture_command":
        return value  # its words were redacted before they were quoted
    if isinstance(value, str):
        return redact(value, secrets, is_code=field in ("source", "check"))
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    if dataclasses.is_dataclass(value):
        fields = {name: _redacted(item, secrets, name) for name, item in vars(value).items()}
        return type(value)(**fields)  # type: ignore[misc]
    return value
