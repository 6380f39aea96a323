"""Read a model's fingerprint: no model code is needed for any of this."""

from __future__ import annotations

import contextlib

from ...frameworks.transformers_models import POSITION_SETTINGS
from ...jsonform import Json
from ...results.diagnosis import PathStep
from ...store.files import DamagedRecord
from ...store.rank import Rank
from ...store.records import CallRecord


class Fingerprint:
    """It knows nothing, and says so, where the model's record is missing or damaged."""

    def __init__(self, rank: Rank, call: CallRecord | None) -> None:
        record = None
        with contextlib.suppress(DamagedRecord):
            record = rank.model(call.model) if call and call.model else None
        stored = record.stored_config if record else None
        self.config: Json = stored.values if stored else {}
        self.classes = record.classes if record else {}
        self.parameters = (
            [row for row in record.tensors if row.role == "parameter" and row.names]
            if record
            else []
        )
        self._shapes = {name: row.shape for row in self.parameters for name in row.names}

    def class_name(self, module: str) -> str | None:
        return self.classes.get(module, "").rpartition(":")[2] or None

    def weight_shape(self, module: str) -> list[int] | None:
        return self._shapes.get(f"{module}.weight" if module else "weight")

    def describe(self, module: str) -> str | None:
        shape, name = self.weight_shape(module), self.class_name(module)
        return f"{name}({', '.join(map(str, shape))})" if name and shape else name

    def path_to(self, module: str) -> list[PathStep]:
        parts = module.split(".") if module else []
        names = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        return [PathStep(name, self.describe(name)) for name in names]

    def setting(self, key: str) -> int | None:
        """A whole number of the config, or of its text model's."""
        text_config = self.config.get("text_config")
        value = self.config.get(
            key, text_config.get(key) if isinstance(text_config, dict) else None
        )
        return value if isinstance(value, int) else None

    @property
    def stated_positions(self) -> int | None:
        return next(filter(None, map(self.setting, POSITION_SETTINGS)), None)

    def tables(self) -> dict[str, int]:
        """The rows of each embedding table, by module."""
        embeddings = (name for name in self.classes if "Embedding" in (self.class_name(name) or ""))
        return {name: shape[0] for name in embeddings if (shape := self.weight_shape(name))}

    def head_of(self, size: int) -> str | None:
        """The last layer that was registered, if it scores ``size`` choices. A replay knows better."""
        tables = self.tables()
        layers = [
            name
            for name in self.classes
            if len(self.weight_shape(name) or ()) > 1 and name not in tables
        ]
        return layers[-1] if layers and (self.weight_shape(layers[-1]) or [0])[0] == size else None
