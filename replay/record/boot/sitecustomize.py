"""Start the recorder when the job imports torch. `replay capture` puts this folder on PYTHONPATH.

Any Python that the job starts runs this file, so it sticks to syntax that every Python 3 reads.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow down every Python that the job starts
if TYPE_CHECKING:
    from typing import Any

_BOOT = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_BOOT))
_AGENT = "_replay_agent"  # not `replay`, which may be the user's own module
_PREFLIGHT = "PYTHON_REPLAY_PREFLIGHT"


def _agent(name: str) -> object:
    """Import a module of this package under the private name."""
    import importlib
    import types

    if _AGENT not in sys.modules:
        package = types.ModuleType(_AGENT)
        package.__path__ = [_PACKAGE]
        sys.modules[_AGENT] = package
    return importlib.import_module(_AGENT + name)


def _for_preflight(module: str, function: str) -> None:
    """Call a function of `preflight.job`, or end the process, which would train on unchecked."""
    try:
        getattr(_agent(".preflight.job." + module), function)()
    except Exception as error:
        reason = sys.executable + " (" + repr(error) + ")"
        sys.stderr.write("replay: a preflight cannot run in " + reason + ".\n")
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
    """Follow `datasets` from its import on: a job may split its data before it imports torch."""
    import contextlib

    with contextlib.suppress(Exception):  # the report then says that the rows are unknown
        _agent(".record.samples.lineage").follow_datasets(None)  # type: ignore[attr-defined]


class ImportWatcher:
    """An import hook that installs itself, and calls ``then`` once ``package`` has run.

    It stays in place until then, because `find_spec("torch")` is also used as a mere probe.
    """

    def __init__(self, package: str, then: "Any") -> None:
        self.package = package
        self.then = then
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: "Any" = None, target: object = None) -> "Any":
        if name != self.package:
            return None
        # Only later finders are asked: an earlier one may be another watcher, and have asked us.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else []
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path) for finder in finders)
        spec = next(filter(None, specs), None)
        loader = spec and spec.loader
        if loader and hasattr(loader, "__dict__") and "exec_module" not in vars(loader):

            def exec_module(module: "Any") -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                if self in sys.meta_path:
                    self.stop()
                    self.then()

            vars(loader)["exec_module"] = exec_module
        return spec


def _run_hidden_sitecustomize() -> None:
    """Run the job's own `sitecustomize`, which this file stands in front of."""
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
        ImportWatcher("datasets", _follow_datasets)
        ImportWatcher("torch", _start_recorder)
        if _PREFLIGHT in os.environ and sys.version_info >= (3, 10):
            _for_preflight("files", "watch_files")
            ImportWatcher("safetensors", lambda: _for_preflight("files", "watch_safetensors"))
    _run_hidden_sitecustomize()
