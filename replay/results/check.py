"""What `crash.check` returns, and the form in which the Python API gives JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..text import printable


class Fields(dict[str, Any]):
    """A JSON object whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def with_attributes(value: Any) -> Any:
    """JSON, with `Fields` in place of each object."""
    if isinstance(value, dict):
        return Fields({key: with_attributes(item) for key, item in value.items()})
    if isinstance(value, list):
        return [with_attributes(item) for item in value]
    return value


@dataclass(frozen=True, repr=False)
class Check:
    """Whether a batch passes now.

    ``passed`` is None where that cannot be decided, and only True is truthy.
    """

    passed: bool | None
    reason: str
    fault: Fields | None = None
    not_judged: tuple[str, ...] = ()  # parts of the step that the answer does not cover

    def __bool__(self) -> bool:
        return self.passed is True

    def __repr__(self) -> str:
        word = {True: "PASSES", False: "STILL FAILS", None: "INCONCLUSIVE"}[self.passed]
        lines = [f"{word}: {self.reason}", *(f"Not judged: {part}" for part in self.not_judged)]
        return "\n".join(map(printable, lines))
