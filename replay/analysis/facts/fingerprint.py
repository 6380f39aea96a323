"""What a capture says of a model and its weights, without running any of its code."""

from __future__ import annotations

import contextlib
from contextlib import suppress

import numpy as np

from ...frameworks.transformers_models import POSITION_SETTINGS
from ...jsonform import Json
from ...results.diagnosis import PathStep, WeightsReport
from ...store.files import DamagedRecord
from ...store.format import DTYPES
from ...store.rank import Batch, Rank
from ...store.records import CallRecord, TensorRow
from ...store.writer import Blob


def _sampled_non_finite(call: CallRecord) -> list[str]:
    names = []
    for sample in call.weights:
        with contextlib.suppress(ValueError):
            blob = Blob.of(sample.dtype, (-1,), bytes.fromhex(sample.data))
            if sample.dtype in DTYPES and not np.isfinite(blob.to_array()).all():
                names.append(sample.name)
    return names


def weight_health(rank: Rank, until: Batch) -> WeightsReport:
    """Return which weights are not finite at the batch ``until``, and since when.

    Only a full scan, which the recorder makes at a fault, can show that all are finite.
    """
    spoiled = {
        batch.step: [name for call in batch.calls for name in _sampled_non_finite(call)]
        for batch in rank.batches
        if batch.step <= until.step and batch.calls
    }
    scans = [fault.bad_weights for fault in until.faults if fault.bad_weights is not None]
    names = next(iter(scans), None) or spoiled.get(until.step, [])
    finite = not names if names or scans else None
    since = min((step for step in spoiled if spoiled[step]), default=None)
    finite_until = max((step for step in spoiled if step < (since or 0)), default=None)
    return WeightsReport(finite, list(dict.fromkeys(names))[:20], since, finite_until)


class Fingerprint:
    """A model's classes, parameter shapes and config. Empty if its record is missing or damaged."""

    def __init__(self, rank: Rank, call: CallRecord | None) -> None:
        self.config: Json = {}
        self.classes: dict[str, str] = {}
        self.parameters: list[TensorRow] = []
        if call and call.model:
            with suppress(DamagedRecord):
                record = rank.model(call.model)
                self.classes = record.classes
                self.parameters = [
                    row for row in record.tensors if row.role == "parameter" and row.names
                ]
                if record.stored_config:
                    self.config = record.stored_config.values
        self._shapes = {name: row.shape for row in self.parameters for name in row.names}

    def class_name(self, module: str = "") -> str:
        """Return the name of a module's class, or "" if it is unknown."""
        return self.classes.get(module, "").rpartition(":")[2]

    def weight_shape(self, module: str) -> list[int]:
        return self._shapes.get(f"{module}.weight" if module else "weight", [])

    def describe(self, module: str) -> str | None:
        """Return a module's class and size, such as `Embedding(50, 8)`."""
        name = self.class_name(module)
        shape = self.weight_shape(module)
        if name and shape:
            return f"{name}({', '.join(map(str, shape))})"
        return name or None

    def path_to(self, module: str) -> list[PathStep]:
        """Return the modules from the model down to ``module``."""
        parts = module.split(".") if module else []
        names = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        return [PathStep(name, self.describe(name)) for name in names]

    def setting(self, key: str) -> int | None:
        """Return a whole number of the config, or of its text model's."""
        text_config = self.config.get("text_config")
        fallback = text_config.get(key) if isinstance(text_config, dict) else None
        value = self.config.get(key, fallback)
        return value if isinstance(value, int) else None

    @property
    def stated_positions(self) -> int | None:
        """The longest input that the config allows."""
        return next(filter(None, map(self.setting, POSITION_SETTINGS)), None)

    def tables(self) -> dict[str, int]:
        """Return the rows of each embedding table, by module."""
        embeddings = (name for name in self.classes if "Embedding" in self.class_name(name))
        return {name: shape[0] for name in embeddings if (shape := self.weight_shape(name))}

    def is_part_of_a_table(self, module: str) -> bool:
        """Return whether a module is a table, or a bare parameter list in one, as an adapter is."""
        if module in self.tables():
            return True
        holder = module.rpartition(".")[0]
        return not self.weight_shape(module) and "Embedding" in self.class_name(holder)

    def head_of(self, size: int) -> str | None:
        """Return the layer that was registered last, if it scores ``size`` choices.

        It is a guess, for where no replay shows the output layer.
        """
        last = self.last_layer()
        return last if last is not None and self.weight_shape(last)[0] == size else None

    def last_layer(self) -> str | None:
        """Return the last module to be registered that has a matrix of weights, and is no table."""
        tables = self.tables()
        layers = (name for name in reversed(self.classes) if len(self.weight_shape(name)) > 1)
        return next((name for name in layers if name not in tables), None)
