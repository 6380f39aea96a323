"""Loaders that the job made and did not get to, as one that it would evaluate with after thousands of steps."""

from __future__ import annotations

import contextlib
from typing import Any

from ...record.data.loaders import LoaderTrails
from ...shadow.stops import headline
from ..batches import reader_of
from ..findings import LoaderCount, Unchecked
from ..inspector import DEFAULT_FOR_ENDLESS, Course, Inspector, stopped_early

_GIVE_IT = "give it to `replay.preflight(model, loader, step=...)`"


def check_unreached(
    loader: Any, name: str, like: Course, inspector: Inspector, trails: LoaderTrails, max_batches: int | None
) -> None:
    """Nothing shows what the job does with its batches. They pass if they would pass as training batches."""
    count = LoaderCount(name)
    with contextlib.suppress(TypeError, NotImplementedError):
        count.total = len(loader)
    inspector.findings.loaders.append(count)
    try:
        reader = reader_of(loader, trails)
        while count.batches < (max_batches or max(count.total or 0, DEFAULT_FOR_ENDLESS) + 1):
            batch = reader.read()
            accepted = inspector.judgements(like, batch)
            if not accepted:
                inspector.note(Unchecked(f"{name} gives batches unlike those that the job was seen with", _GIVE_IT))
                return
            program, judgement = accepted[0]
            if judgement.breaches:
                rows = [sample.dataset_index for sample in inspector.culprits(program, batch, judgement.breaches)[0]]
                where = f"dataset row {rows[0]}" if rows and rows[0] is not None else f"batch {batch.position}"
                fault = judgement.breaches[0].finding.describe()
                inspector.note(Unchecked(f"in {name}, {where} would fail as a training batch: {fault}", _GIVE_IT))
                return
            for unchecked in judgement.unchecked:
                inspector.note(unchecked)
            count.batches, count.samples = reader.count, reader.samples
            inspector.save_now_and_then()
        inspector.note(stopped_early(count, "--max-batches"))
    except StopIteration:
        count.complete = True
        inspector.note(Unchecked(f"{name} was checked as if the job trained on it", _GIVE_IT, blocks_clean=False))
    except Exception as error:
        inspector.note(Unchecked(f"{name} raises {headline(error)}", _GIVE_IT))
