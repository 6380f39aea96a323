"""Compare stored tensors with the few values of each parameter that the capture holds."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...frameworks.checkpoints.files import SECOND_COPY
from ...store.records import WeightSample
from ...store.writer import Blob
from ..model.inputs import to_tensor
from .matching import Fit
from .stored import StoredTensor

_SAMPLES_READ = 16  # each costs the reading of a whole tensor


def spread(samples: Sequence[WeightSample]) -> Sequence[WeightSample]:
    return samples[:: len(samples) // _SAMPLES_READ + 1]


class Distances:
    """Remembers each comparison, since choosing a state dict and judging it make the same ones."""

    def __init__(self) -> None:
        self._known: dict[tuple[StoredTensor, WeightSample], float | None] = {}

    def between(self, tensor: StoredTensor | None, sample: WeightSample) -> float | None:
        """0 for the same values, and up to 1 for unrelated ones. None where there is nothing to compare."""
        if tensor is None or sample.offset is None:
            return None
        if (tensor, sample) not in self._known:
            self._known[tensor, sample] = _distance(tensor, sample, sample.offset)
        return self._known[tensor, sample]

    def nearest(
        self, fits: list[Fit], at_call: Sequence[WeightSample], at_start: Sequence[WeightSample]
    ) -> Fit:
        """The fit whose values are closest to the call's, then to those when the model was first seen."""
        at_call, at_start = (spread(_telling(fits, samples)) for samples in (at_call, at_start))

        def remoteness(fit: Fit) -> tuple[float, float, bool]:
            is_second_copy = bool(SECOND_COPY.search(f"{fit.state.path.name} {fit.prefix}"))
            now, first = self._mean(fit, at_call), self._mean(fit, at_start)
            if now == math.inf:  # a call samples no frozen weights
                now = first
            return now, first, is_second_copy

        return min(fits, key=remoteness)

    def _mean(self, fit: Fit, samples: Sequence[WeightSample]) -> float:
        distances = (self.between(fit.tensors.get(sample.name), sample) for sample in samples)
        known = [distance for distance in distances if distance is not None]
        return sum(known) / len(known) if known else math.inf


def _telling(fits: list[Fit], samples: Sequence[WeightSample]) -> list[WeightSample]:
    return [sample for sample in samples if len({fit.tensors.get(sample.name) for fit in fits}) > 1]


def _distance(tensor: StoredTensor, sample: WeightSample, offset: int) -> float | None:
    sampled = to_tensor(Blob(sample.dtype, (-1,), bytes.fromhex(sample.data), 0))
    stored = tensor.read().reshape(-1)[offset : offset + len(sampled)].to(sampled.dtype).double()
    if len(stored) != len(sampled):
        return None
    live = sampled.double()
    differs = ~torch.isclose(stored, live, 0, 0, equal_nan=True)
    relative = ((stored - live).abs() / (stored.abs() + live.abs())).nan_to_num(1, 1, 1)
    return float(relative[differs].sum()) / len(live)
