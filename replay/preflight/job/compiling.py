"""Run compiled code as plain code, which shows its ops and starts at once.

FlexAttention is the exception. Uncompiled, it builds its whole matrix of scores: 137 GB for 32
heads at 32k tokens.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from ... import torchapi
from ...record.patches import Function, Patches

_FLEX = "torch.nn.attention.flex_attention"


class CompilePatches:
    """The wrappers of `torch.compile` and of FlexAttention."""

    def __init__(
        self,
        is_the_jobs: Callable[[], bool],
        unwatched: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        """``is_the_jobs`` is false during our own replays.

        Inside ``unwatched()`` no mode of ours is active.
        """
        self._is_the_jobs = is_the_jobs
        self._unwatched = unwatched
        self._compile: Function = torch.compile
        self._backend: Any = None  # that the job asked for last
        self._in_flex = False

    def install(self, patches: Patches) -> None:
        patches.wrap(torch, "compile", self._plain_compile)
        if importlib.util.find_spec(_FLEX):
            flex = importlib.import_module(_FLEX)
            patches.wrap(flex, "flex_attention", self._fused)
            patches.wrap(flex, "create_block_mask", self._fused)

    def _plain_compile(self, original: Function) -> Function:
        def compile(model: Any = None, **options: Any) -> Any:
            if model is None or self._in_flex:
                return original(model, **options)
            is_torchs_own = getattr(model, "__name__", "") == "_flex_attention_hop_wrapper"
            if not (is_torchs_own or options.get("disable")):
                self._backend = options.get("backend", "inductor")
            if not isinstance(model, torch.nn.Module):
                return model
            # The wrapper stays, since it shows in the names of a checkpoint's weights.
            compiled = original(model, **options)
            if compiled is not model:
                compiled.__dict__["forward"] = model.__call__
            return compiled

        return compile

    def _fused(self, original: Function) -> Function:
        @functools.cache
        def compiled(backend: Any) -> Function:
            return self._compile(original, backend=backend)

        def run(*args: Any, **kwargs: Any) -> Any:
            if torchapi.is_dynamo_tracing() or not self._is_the_jobs():
                return original(*args, **kwargs)
            self._in_flex = True
            try:
                with self._unwatched():
                    function = original if self._backend is None else compiled(self._backend)
                    return function(*args, **kwargs)
            finally:
                self._in_flex = False

        return run
