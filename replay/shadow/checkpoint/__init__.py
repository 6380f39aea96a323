"""Real weights for a replay, read one tensor at a time, and compared with what the capture sampled.

`search` finds the state dicts at a path, `formats` opens them, and `matching` fits them to the
model. Of those that fit, a call gets the one that is nearest to the values that it sampled.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from ...errors import ReplayError
from ...frameworks.checkpoints.names import SECOND_COPY
from ...store.records import CallRecord, ModelRecord, WeightSample
from ...store.writer import Blob
from ..engine.unknown import Unknown
from ..errors import Unreplayable
from ..model.inputs import to_tensor
from ..protocol import CheckpointMatch
from .matching import Fit
from .search import best_fits
from .stored import Damaged, StoredTensor, brief

_TENSORS_KEPT = 3  # a loop over experts asks for the same few again and again
_SAMPLES_READ = 16  # each costs the reading of a whole tensor


class Checkpoint:
    """The weights at the path that the user gave. Opening it raises ReplayError if none fit.

    ``modules`` are the rebuilt model's, which transformers needs to convert names.
    """

    def __init__(
        self,
        path: Path,
        model: ModelRecord,
        trusted: bool = False,
        modules: Mapping[str, Module] | None = None,
    ) -> None:
        self._path = path
        self._rows = {name: row for row in model.tensors for name in row.names}
        self._at_start = model.weights
        self._fits = best_fits(path, model, trusted, modules)
        # Choosing a state dict and judging it make the same comparisons.
        self._distance = functools.cache(_distance)
        self._fit = self._fits[0]
        self._recent: dict[str, Tensor] = {}

    def for_call(self, call: CallRecord) -> Checkpoint:
        """Return a copy that uses the state dict nearest to this call's weights."""
        chosen = copy.copy(self)
        chosen._recent = {}
        with self._reading():
            chosen._fit = self._nearest(call)
        return chosen

    def _nearest(self, call: CallRecord) -> Fit:
        """Return the fit that is closest to the call's weights, then to the job's first ones."""
        at_call = _spread(_distinguishing(self._fits, call.weights))
        at_start = _spread(_distinguishing(self._fits, self._at_start))

        def remoteness(fit: Fit) -> tuple[float, float, bool]:
            is_second_copy = bool(SECOND_COPY.search(f"{fit.state.path.name} {fit.prefix}"))
            now = self._mean_distance(fit, at_call)
            first = self._mean_distance(fit, at_start)
            if now == math.inf:  # a call samples no frozen weights
                now = first
            return now, first, is_second_copy

        return min(self._fits, key=remoteness)

    def _mean_distance(self, fit: Fit, samples: Sequence[WeightSample]) -> float:
        distances = (self._distance(fit.tensors.get(sample.name), sample) for sample in samples)
        known = [distance for distance in distances if distance is not None]
        return sum(known) / len(known) if known else math.inf

    def load_for(self, tensor: Unknown) -> Tensor | None:
        """Return the values of a parameter or buffer, or None if the checkpoint lacks them."""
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
                why = f"{name} cannot be read from {self._path} ({brief(error)})"
                raise Unreplayable(why) from None
        self._recent[name] = values
        return values

    def compare(self, call: CallRecord) -> CheckpointMatch:
        """Return whether these are the call's weights, and which parameters are lacking."""
        chosen = self.for_call(call)
        missing = [
            name
            for name, row in self._rows.items()
            if row.role == "parameter" and row.names[0] not in chosen._fit.tensors
        ]
        # A call samples a few of the trained weights. Frozen ones are as they were when the model
        # was described.
        frozen = [sample for sample in self._at_start if not self._rows[sample.name].trained]
        with self._reading():
            agree_at_call = [chosen._agrees(sample) for sample in call.weights]
            agree_frozen = [chosen._agrees(sample) for sample in _spread(frozen)]
        if False in agree_at_call or False in agree_frozen:
            return CheckpointMatch(False, missing)
        return CheckpointMatch(True if True in agree_at_call else None, missing)

    def _agrees(self, sample: WeightSample) -> bool | None:
        if sample.name not in self._rows:
            return None
        name = self._rows[sample.name].names[0]
        if name in self._fit.misshapen and name not in self._fit.tensors:
            return False
        distance = self._distance(self._fit.tensors.get(name), sample)
        return None if distance is None else distance == 0

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ReplayError(str(Damaged(self._path, brief(error)))) from None


def _spread(samples: Sequence[WeightSample]) -> Sequence[WeightSample]:
    return samples[:: len(samples) // _SAMPLES_READ + 1]


def _distinguishing(fits: list[Fit], samples: Sequence[WeightSample]) -> list[WeightSample]:
    """Return the samples that can tell these fits apart."""
    return [sample for sample in samples if len({fit.tensors.get(sample.name) for fit in fits}) > 1]


def _distance(tensor: StoredTensor | None, sample: WeightSample) -> float | None:
    """Return how far a stored tensor is from the few values of it that the capture holds.

    That is 0 for the same values, up to 1 for unrelated ones, and None with nothing to compare.
    """
    if tensor is None or sample.offset is None:
        return None
    sampled = to_tensor(Blob(sample.dtype, (-1,), bytes.fromhex(sample.data), 0))
    stored = tensor.read().reshape(-1)[sample.offset :][: len(sampled)].to(sampled.dtype).double()
    if len(stored) != len(sampled):
        return None
    live = sampled.double()
    differs = ~torch.isclose(stored, live, 0, 0, equal_nan=True)
    relative = ((stored - live).abs() / (stored.abs() + live.abs())).nan_to_num(1, 1, 1)
    return float(relative[differs].sum()) / len(live)
