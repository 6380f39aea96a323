"""Build a length test that allows for what the loop adds to its loader's samples.

The loop may join a prefix to a batch, generate after it, or drop its last token to make targets.
Each recorded batch shows that: it is the furthest position that the model looked up, less the
width of the batch that it started from. If a batch 500 wide reached position 519, the loop added
20, and a table of 512 positions takes samples of up to 492 tokens.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..analysis.facts.inputs import call_inputs
from ..analysis.survey.verdicts import BatchVerdict
from ..analysis.trace.layout import LoadedBatch
from ..results.finding import Site
from ..store.files import DamagedRecord
from ..store.rank import Batch
from ..store.tree import path_name
from .criterion import Criterion

_MOST_DROPPED_BY_THE_LOOP = 7
_MOST_SAMPLES = 32
_SHARED_WITH_THE_MODEL = 0.9  # of a field's values, for it to be the one that the model read


class Tokens(NamedTuple):
    """The sequences that a step started from."""

    samples: list[np.ndarray]  # without their padding
    width: int


def with_loop_length(criterion: Criterion, site: Site, verdicts: list[BatchVerdict]) -> Criterion:
    """Return the test for samples as the loader yields them.

    ``verdicts`` has the failing one first.
    """
    skipped_rows = (criterion.bound or 0) - int(criterion.high)
    recorded: dict[tuple[int, ...], None] = {}
    added: list[int] = []
    in_clean_batches: list[int] = []
    for verdict in verdicts:
        tokens = tokens_of(verdict.batch, criterion)
        positions = verdict.extremes(site)
        if tokens is None or positions is None:
            continue
        for sample in sorted(tokens.samples, key=len, reverse=True):
            if sample.size and len(recorded) < _MOST_SAMPLES:
                recorded[tuple(sample.tolist())] = None
        if verdict.batch.phase == verdicts[0].batch.phase:
            added.append(_added(int(positions.highest) + 1 - skipped_rows, tokens))
            if not verdict.fault:
                in_clean_batches.append(added[-1])

    most = max(added, default=0)
    doubts = []
    if verdicts[0].batch.phase == "generate":
        # A failing batch stopped early, and a clean one may have met its end token.
        if in_clean_batches.count(most) < 2 or min(in_clean_batches) < most:
            doubts.append(
                f"Generation was seen to add up to {most} positions. If it may run longer, "
                "shorter rows fail too."
            )
    elif most > 0 and min(added) < most:
        doubts.append(
            f"The loop added {min(added)} to {most} tokens to a batch. If it adds more, "
            "shorter rows fail too."
        )
    return replace(criterion.with_added(most), recorded=tuple(recorded), doubts=tuple(doubts))


def _added(reach: int, tokens: Tokens) -> int:
    """Return how many tokens the loop added, given how many positions the model looked up."""
    if reach >= tokens.width:
        return reach - tokens.width
    dropped = max(map(len, tokens.samples)) - reach  # some models give padding no positions
    return -dropped if 0 < dropped <= _MOST_DROPPED_BY_THE_LOOP else 0


def tokens_of(batch: Batch, criterion: Criterion) -> Tokens | None:
    """Return the tested field as the loader yielded it, or else as the step's first call got it."""
    inputs = call_inputs(batch.calls[0]) if batch.calls else []
    given = {entry.name: entry.values for entry in inputs if entry.is_integer and entry.values.ndim}
    for fetch in batch.fetches[:1]:
        with contextlib.suppress(DamagedRecord):
            if found := _in_loader(LoadedBatch(fetch, fetch.arrays()), given, criterion):
                return found
    for name in _likeliest_first(given, criterion)[:1]:
        rows = given[name].reshape(-1, given[name].shape[-1])
        return Tokens(_unpadded(rows, _mask_for(name, given)), rows.shape[1])
    return None


def _in_loader(
    loaded: LoadedBatch, given: dict[str, np.ndarray], criterion: Criterion
) -> Tokens | None:
    paths = {
        path_name(path): path
        for path, values in loaded.arrays.items()
        if values.dtype.kind in "iub"
    }
    fields = {name: loaded.arrays[path] for name, path in paths.items()}
    for name in _likeliest_first(fields, criterion):
        values = fields[name]
        layout = loaded.layout(paths[name])
        sample_axis = layout.axis if layout else None
        if values.ndim == 1 and sample_axis == 0:  # one number for each sample
            continue
        is_read = any(
            np.isin(values, other).mean() > _SHARED_WITH_THE_MODEL for other in given.values()
        )
        if not is_read and name != criterion.field:
            continue
        mask = _mask_for(name, fields)
        if sample_axis == 1 and values.ndim == 2:  # the sequence comes first
            values = values.T
            mask = None if mask is None else mask.T
        rows = values.reshape(-1, values.shape[-1])
        if mask is not None or loaded.fetch.collation == "custom":
            lengths = layout.lengths if layout else None
            return Tokens(_unpadded(rows, mask, lengths), rows.shape[1])
        return Tokens(list(rows), rows.shape[1])
    return None


def _likeliest_first(fields: dict[str, np.ndarray], criterion: Criterion) -> list[str]:
    """Return the fields that could be the sequence: those with a usual name, then the largest."""
    usual = (criterion.field, *criterion.stored_columns)
    candidates = []
    for name, values in fields.items():
        if values.ndim and values.size and "mask" not in name:
            candidates.append(name)
    candidates.sort(key=lambda name: -fields[name].size)
    return sorted(candidates, key=lambda name: (*usual, name).index(name))


def _mask_for(name: str, fields: dict[str, np.ndarray]) -> np.ndarray | None:
    if "label" in name:
        return None
    for other, mask in fields.items():
        if other.endswith("attention_mask") and mask.shape == fields[name].shape:
            return mask
    return None


def _unpadded(
    rows: np.ndarray, mask: np.ndarray | None, lengths: np.ndarray | None = None
) -> list[np.ndarray]:
    if mask is not None:
        return [row[kept != 0] for row, kept in zip(rows, mask.reshape(rows.shape))]
    if lengths is not None and len(lengths) == len(rows):
        is_left_padded = all(
            (row[: len(row) - length] == row[0]).all() for row, length in zip(rows, lengths)
        )
        if is_left_padded and lengths.min() < rows.shape[1] - 1:
            return [row[len(row) - length :] for row, length in zip(rows, lengths)]
        return [row[:length] for row, length in zip(rows, lengths)]
    if len(rows) == 1 or rows.shape[1] < 2:
        return list(rows)
    # Nothing says what is padding, but it is what repeats at the end of a row.
    repeated = rows[rows[:, -1] == rows[:, -2], -1]
    if not repeated.size:
        return list(rows)
    return [row[: len(np.trim_zeros(row != repeated[0], "b"))] for row in rows]
