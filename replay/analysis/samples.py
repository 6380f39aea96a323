"""Describe the samples that are to blame. Ids are text, so they appear only on request."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..results.diagnosis import Sample
from .causes.study import FaultStudy
from .trace.trace import Sequence

_MAX_POSITIONS = 4096


def _input_like(study: FaultStudy, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    return next(
        (i.values for i in study.trace.inputs if i.name.endswith(name) and i.values.shape == shape),
        None,
    )


def are_all_masked(study: FaultStudy) -> bool | None:
    """Whether the attention mask covers every offender, which does not stop the lookup."""
    source = study.trace.source
    mask = _input_like(study, "attention_mask", source.tensor.values.shape) if source else None
    return None if mask is None or source is None else not mask.reshape(-1)[source.cells].any()


def _same_row_of(study: FaultStudy, name: str, values: np.ndarray) -> np.ndarray | None:
    """In the input called ``name``, the row that holds ``values`` in some input."""
    for given in study.trace.inputs:
        if given.values.ndim == 2 and given.values.shape[1] == len(values):
            rows = np.flatnonzero((given.values == values).all(1))
            if len(rows) == 1:
                wanted = _input_like(study, name, given.values.shape)
                return None if wanted is None else wanted[rows[0]]
    return None


def describe_samples(study: FaultStudy, show_text: bool) -> list[Sample]:
    described = []
    for reference in study.trace.samples:
        sample = Sample(**vars(reference))
        sequence = study.trace.sequences.get(reference.batch_row or 0)
        if sequence is not None and len(sequence.values) > 1:
            sample = _with_sequence(study, sample, sequence, show_text)
        described.append(sample)
    return described


def _with_sequence(
    study: FaultStudy, sample: Sample, sequence: Sequence, show_text: bool
) -> Sample:
    mask = _same_row_of(study, "attention_mask", sequence.values)
    sample = replace(
        sample,
        length=None if mask is None else int(np.count_nonzero(mask)),
        padded_to=len(sequence.values),
        offending=np.flatnonzero(sequence.offending)[:_MAX_POSITIONS].tolist(),
    )
    ids = _same_row_of(study, "input_ids", sequence.values)
    if ids is None and study.op == "embedding":
        ids = sequence.values
    if not show_text or ids is None:
        return sample
    tokens = (
        study.tokenizer.pieces(ids.tolist())
        if study.tokenizer
        else [f" {index}" for index in ids.tolist()]
    )
    return replace(sample, tokens=tokens, text="".join(tokens).strip())
