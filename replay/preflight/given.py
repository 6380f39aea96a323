"""Make a program of a model that the user hands over, where no loop was seen. Nothing here touches a GPU."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..errors import ReplayError
from ..frameworks.wrappers import named_modules, unwrap
from ..record.encode import Encoder
from ..record.sources import Sources
from ..shadow.model.rebuild import parameters_on_meta
from ..shadow.trees import Leaves, instances_in, with_leaves
from ..store.records import CallRecord
from .batches import Batch
from .live_model import store_model
from .program import Callee, Node, Program, StoredModel, Value, layout_of

Step = Callable[[Any, Any], Any]
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
GIVE_A_STEP = "pass step=lambda model, batch: ..., which does with a batch what your loop does"


def model_from(given: Module | Callable[[], Module]) -> Module:
    if isinstance(given, Module):
        return unwrap(given)
    if not callable(given):
        raise ReplayError(
            f"model is a {type(given).__name__}. Pass a torch.nn.Module, or its class."
        )
    name = getattr(given, "__name__", "the function")
    try:
        with parameters_on_meta(), torch.device("cpu"):
            built = given()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ReplayError(
            f"{name}() fails ({cause}). Build the model on the CPU or on meta, and pass that."
        ) from None
    if not isinstance(built, Module):
        raise ReplayError(
            f"{name}() gives a {type(built).__name__}. Pass a torch.nn.Module, or its class."
        )
    return unwrap(built)


class GivenModel:
    def __init__(self, model: Module, step: Step | None, folder: Path, sources: Sources) -> None:
        self._model, self._step, self._folder, self._sources = model, step, folder, sources
        self._stored: tuple[StoredModel, str] | None = None

    def _store(self, classes: set[type]) -> tuple[StoredModel, str]:
        steps = [self._step] if self._step else []
        description = store_model(self._model, self._folder / "model", classes, steps)
        self._sources.note_functions(description.functions)
        return StoredModel(self._folder / "model"), description.record.digest

    def program_for(self, batch: Batch) -> Program:
        """It fits every batch with the same layout."""
        values: Leaves = {path: Value() for path in batch.leaves}
        names, args, kwargs = self._arguments(batch.value, with_leaves(batch.value, values))
        used = set(instances_in((args, kwargs), Value))
        if self._stored is None:
            encoder = Encoder(0)
            encoder.encode(batch.value)
            self._stored = self._store(
                {cls for cls in encoder.classes if not cls.__module__.startswith("transformers.")}
            )
        model, digest = self._stored
        record = CallRecord(
            model=digest,
            target="",
            function=0 if self._step else None,
            inputs={"t": "dict", "pairs": [[name, None] for name in (*names, *kwargs)]},
            positional=len(names),
            state=[],
            training="".join(
                str(int(module.training)) for module in named_modules(self._model).values()
            ),
            on_host=False,
        )
        inputs = {path: value for path, value in values.items() if value in used}
        call = Node("call", Callee(model, record), args, kwargs)
        return Program(layout_of(batch.leaves), inputs, [call], on_device=frozenset(inputs))

    def _arguments(
        self, batch: Any, template: Any
    ) -> tuple[list[str], tuple[Any, ...], dict[str, Any]]:
        """The names of the positional arguments, those arguments, and the keywords."""
        if self._step:
            return ["model", "batch"], (template,), {}
        parameters = list(inspect.signature(self._model.forward).parameters.values())
        positional = [parameter for parameter in parameters if parameter.kind in _BY_POSITION]
        required = [
            parameter.name for parameter in positional if parameter.default is parameter.empty
        ]
        if isinstance(batch, Mapping) and not isinstance(template, Value):
            fields = dict(template.items())
            named = {parameter.name for parameter in parameters if parameter.kind in _BY_NAME}
            if named & fields.keys() and fields.keys() >= set(required):
                takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
                return (
                    [],
                    (),
                    {
                        k: v
                        for k, v in fields.items()
                        if k in named or (takes_any and _is_tensor(batch[k]))
                    },
                )
            if len(required) > 1 or len(positional) != 1:
                wanted = ", ".join(required or sorted(named)[:6])
                raise ReplayError(
                    f"the batch has {', '.join(map(str, fields))}, and forward takes {wanted}; {GIVE_A_STEP}."
                )
        elif isinstance(batch, (list, tuple)) and not isinstance(template, Value):
            count = max(len(required), 1)
            if len(batch) < count:
                raise ReplayError(
                    f"the batch has {len(batch)} parts, and forward needs {count}; {GIVE_A_STEP}."
                )
            names = [*(parameter.name for parameter in positional), "arg0"][:count]
            return names, tuple(template[:count]), {}
        return [positional[0].name if positional else "arg0"], (template,), {}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)
