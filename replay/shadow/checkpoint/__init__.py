"""Real weights for a replay, read one tensor at a time, and compared with what the capture sampled.

`search` finds the state dicts at a path, `formats` opens them, `matching` fits them to the model, and `samples`
chooses among those that fit.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor
from torch.nn import Module

from ...errors import ReplayError
from ...store.records import CallRecord, ModelRecord, WeightSample
from ..engine.shapes import Unreplayable
from ..engine.unknown import Unknown
from ..protocol import CheckpointMatch
from .opening import best_fits
from .samples import Distances, spread
from .stored import Damaged, brief

_TENSORS_KEPT = 3  # a loop over experts asks for the same few again and again


class Checkpoint:
    def __init__(
        self,
        path: Path,
        model: ModelRecord,
        trusted: bool = False,
        modules: Mapping[str, Module] | None = None,
    ) -> None:
        """``modules`` are the rebuilt model's, which transformers needs to convert names. Raises ReplayError."""
        self._path = path
        self._rows = {name: row for row in model.tensors for name in row.names}
        self._at_start = model.weights
        self._fits = best_fits(path, model, trusted, modules)
        self._distances = Distances()
        self._fit = self._fits[0]
        self._recent: dict[str, Tensor] = {}

    def for_call(self, call: CallRecord) -> Checkpoint:
        """The checkpoint as this call needs it: of several state dicts that fit, the one nearest to its weights."""
        chosen = copy.copy(self)
        chosen._recent = {}
        with self._reading():
            chosen._fit = self._distances.nearest(self._fits, call.weights, self._at_start)
        return chosen

    def load_for(self, tensor: Unknown) -> Tensor | None:
        """The values of a parameter or buffer of the shadow model, or None if the checkpoint lacks them."""
        name = next(iter(tensor.weight_names), "")
        stored = self._fit.tensors.get(name)
        if stored is None or stored.shape != tuple(tensor.shape):
            return None
        values = self._recent.pop(name, None)
        if values is None:
            if len(self._recent) == _TENSORS_KEPT:
                del self._recent[next(iter(self._recent))]
            try:
                values = stored.read().to(tensor.dtype)
            except Exception as error:
                raise Unreplayable(
                    f"{name} cannot be read from {self._path} ({brief(error)})"
                ) from None
        self._recent[name] = values
        return values

    def compare(self, call: CallRecord) -> CheckpointMatch:
        chosen = self.for_call(call)
        parameters = {name: row for name, row in self._rows.items() if row.role == "parameter"}
        missing = [
            name for name, row in parameters.items() if row.names[0] not in chosen._fit.tensors
        ]
        # A call samples a few of the trained weights. Frozen ones are as they were when the model was described.
        frozen = [sample for sample in self._at_start if not self._rows[sample.name].trained]
        with self._reading():
            agree_at_call = [chosen._agrees(sample) for sample in call.weights]
            agree_frozen = [chosen._agrees(sample) for sample in spread(frozen)]
        if False in agree_at_call or False in agree_frozen:
            return CheckpointMatch(False, missing)
        return CheckpointMatch(True if True in agree_at_call else None, missing)

    def _agrees(self, sample: WeightSample) -> bool | None:
        if sample.name not in self._rows:
            return None
        name = self._rows[sample.name].names[0]
        if name in self._fit.misshapen and name not in self._fit.tensors:
            return False
        distance = self._distances.between(self._fit.tensors.get(name), sample)
        return None if distance is None else distance == 0

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ReplayError(str(Damaged(self._path, brief(error)))) from None
