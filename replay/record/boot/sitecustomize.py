"""Start the recorder when the job imports torch. `replay capture` puts this folder on PYTHONPATH.

Any Python that the job starts runs this file, so it sticks to syntax that every Python 3 reads.
"""

import os
import sys

_BOOT = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_BOOT))
_AGENT = "_replay_agent"  # not `replay`, which may be the user's own module
_PREFLIGHT = "PYTHON_REPLAY_PREFLIGHT"


def _agent(name: str) -> object:
    import importlib
    import types

    if _AGENT not in sys.modules:
        package = types.ModuleType(_AGENT)
        package.__path__ = [_PACKAGE]
        sys.modules[_AGENT] = package
    return importlib.import_module(_AGENT + name)


def _for_preflight(module: str, function: str) -> None:
    """If this fails, the process ends: it would train to its end, unchecked."""
    try:
        getattr(_agent(".preflight.job." + module), function)()
    except Exception as error:
        sys.stderr.write(
            "replay: a preflight cannot run in " + sys.executable + " (" + repr(error) + ").\n"
        )
        sys.stderr.flush()
        os._exit(70)


def _start_recorder() -> None:
    if _PREFLIGHT in os.environ:
        _for_preflight("session", "start_from_environment")
        return
    try:
        _agent(".record.session").start_from_environment()  # type: ignore[attr-defined]
    except Exception as error:
        sys.stderr.write(
            "replay: capture stopped: it could not start (" + repr(error) + "). Training goes on.\n"
        )


def _follow_datasets() -> None:
    """A job may split and shuffle its data before it imports torch."""
    import contextlib

    with contextlib.suppress(Exception):  # the rows then have no trail, and the report says so
        _agent(".record.samples.lineage").follow_datasets(None)  # type: ignore[attr-defined]


class _ImportWatcher:
    """Stays in place until its package has run, because `find_spec("torch")` is also used as a probe."""

    def __init__(self, package: str, then: object) -> None:
        self.package, self.then = package, then

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != self.package:
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        loader = spec and spec.loader
        if loader and hasattr(loader, "__dict__") and "exec_module" not in vars(loader):

            def exec_module(module: object) -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)  # type: ignore[arg-type]
                if self in sys.meta_path:  # type: ignore[comparison-overlap,unused-ignore]
                    sys.meta_path.remove(self)  # type: ignore[arg-type]
                    self.then()  # type: ignore[operator]

            vars(loader)["exec_module"] = exec_module
        return spec


def _run_hidden_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _BOOT]
    if "PYTHON_REPLAY_CAPTURE" in os.environ:
        sys.meta_path[:0] = [
            _ImportWatcher("torch", _start_recorder),
            _ImportWatcher("datasets", _follow_datasets),
        ]  # type: ignore[list-item]
        if _PREFLIGHT in os.environ and sys.version_info >= (3, 10):
            _for_preflight("files", "watch_files")
            sys.meta_path.insert(
                0,
                _ImportWatcher("safetensors", lambda: _for_preflight("files", "watch_safetensors")),
            )  # type: ignore[arg-type]
    _run_hidden_sitecustomize()
