"""Get what the recorder wrote of a model call, before its ring lets go of it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ...record.journal import Journal
from ...shadow.model.inputs import tensors_of
from ...store.rank import Rank, load_batches
from ..program import Callee, StoredModel


class Callees:
    def __init__(self) -> None:
        self._models: dict[str, tuple[StoredModel, Path]] = {}

    def latest(self, journal: Journal, folder: str) -> Callee:
        """The call that is about to run. ``folder`` gets a copy of its model's record."""
        rank = Rank(journal.rank, Path(journal.ring.folder), journal.info)
        load_batches(rank)
        record = max((call for batch in rank.batches for call in batch.calls), key=lambda call: call.seq)
        if record.model is None:
            raise LookupError("the job makes new models too often for each one to be described")
        if record.model not in self._models:
            recorded = rank.model_path(record.model)
            self._models[record.model] = StoredModel(Path(shutil.copy(recorded, folder))), recorded
        state = tensors_of(record.blobs()) if record.state else {}
        return Callee(self._models[record.model][0], record, state)

    def refresh(self) -> None:
        """The recorder adds its kernels' shapes to a model's record once the first call has returned."""
        for model, recorded in self._models.values():
            if os.path.exists(recorded) and os.path.getsize(recorded) != os.path.getsize(model.path):
                shutil.copy(recorded, model.path)
