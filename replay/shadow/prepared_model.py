"""What is set up once around a shadow model, so that a pass costs little more for a model of a thousand modules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..store.records import CallRecord
from .engine.dispatch import Engine
from .kernel_fallback import KernelFallback
from .model.rebuild import Shadow
from .model.state import Baseline, share_idle_hooks
from .repeats.layers import Layer, Layers
from .repeats.skipper import Skipper


class PreparedModel:
    def __init__(self, shadow: Shadow) -> None:
        share_idle_hooks(shadow)
        self._layers = Layers(shadow)
        self._fallback = KernelFallback(shadow)
        self._skipper: Skipper | None = None
        for layer in self._layers.repeated:
            vars(layer.module)["forward"] = self._skippable(layer, layer.module.forward)
        self._baseline = Baseline(shadow)
        self.may_spare = True  # until a pass has needed what it spared

    def _skippable(self, layer: Layer, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._skipper is None:
                return forward(*args, **kwargs)
            return self._skipper.run(layer, forward, args, kwargs)

        return run

    @contextlib.contextmanager
    def serving(self, engine: Engine, call: CallRecord, job_error: str | None) -> Iterator[Skipper]:
        """Afterwards the model is as it was."""
        skipper = Skipper(self._layers, engine)
        self._skipper = (
            None if engine.load_weight else skipper
        )  # with real weights, no two layers are alike
        try:
            with (
                self._baseline.restored(call.training),
                self._fallback.serving(engine, call.target, job_error),
            ):
                yield skipper
        finally:
            self._skipper = None


def prepared(shadow: Shadow) -> PreparedModel:
    """Return what is set up around ``shadow``. The first pass sets it up."""
    if not isinstance(shadow.prepared, PreparedModel):
        shadow.prepared = PreparedModel(shadow)
    return shadow.prepared
