"""A CPU-shadow replay debugger for CUDA device-side asserts. See docs/python-api.md."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import GuardError, ReplayError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api.crash import Crash, load
    from .api.diagnosis import Diagnosis
    from .api.explain import explain
    from .api.preflight import Preflight, preflight
    from .notebook.block import capture
    from .results.check import Check

__all__ = [
    "Check",
    "Crash",
    "Diagnosis",
    "GuardError",
    "Preflight",
    "ReplayError",
    "capture",
    "explain",
    "load",
    "preflight",
]

# Imported on first use: a job that only catches GuardError must not pay for pandas.
_HOMES = {
    "Check": ".results.check",
    "Crash": ".api.crash",
    "Diagnosis": ".api.diagnosis",
    "Preflight": ".api.preflight",
    "capture": ".notebook.block",
    "explain": ".api.explain",
    "load": ".api.crash",
    "preflight": ".api.preflight",
}

# `replay.preflight` is a function, and also the name of a subpackage. Python binds a subpackage to
# its parent only at its first import, so importing it here and unbinding it leaves the name to the
# function for good.
importlib.import_module(".preflight", __name__)
globals().pop("preflight", None)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'replay' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext replay` adds the `%%replay` cell magic."""
    from .notebook.magics import register_magics

    register_magics(shell)
