"""Stand in for an op that the job's own code registered with torch.

It is not registered again: a preflight replays inside the job, whose op must stay as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function

from ..engine.dispatch import Engine
from ..engine.shapes import Unreplayable, hands_on, map_leaves, tensors_in
from ..engine.unknown import unknown
from ..stops import describe_stop


@dataclass(eq=False)
class CustomOp:
    """A `torch.library` op, as far as the capture holds it. A call reaches the replay's function mode."""

    name: str
    body: Callable[..., Any] | None = None
    fake: Callable[..., Any] | None = None  # it gives the result's shapes
    written: tuple[str, ...] = ()  # the arguments that it writes to

    @hands_on
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(self, (), *args, **kwargs)

    @property
    def default(self) -> CustomOp:
        return self

    @hands_on
    def run(self, engine: Engine, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its body is replayed like the rest of the model. Where that cannot run, it is stepped over."""
        arguments = self._by_name(args, kwargs)
        engine.note_kernel_call(self.name, arguments)
        failure: Exception = Unreplayable(f"it calls {self.name}, whose kernel is not here")
        if self.body:
            try:
                return self.body(*args, **kwargs)
            except Exception as error:
                if describe_stop(error).raised:
                    raise
                failure = error
        if self.fake is None:
            raise failure
        engine.step_over(self.name, arguments)
        for tensor in tensors_in([arguments.get(name) for name in self.written]):
            engine.forget_values(tensor)
        return map_leaves(
            lambda like: unknown(like.shape, like.dtype), self.fake(*args, **kwargs), Tensor
        )

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        function = self.body or self.fake
        names = list(inspect.signature(function).parameters) if function else []
        names += map(str, range(len(args)))
        return dict(zip(names, args), **kwargs)
