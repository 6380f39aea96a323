"""The capture and its bisection as pandas tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pandas as pd

from ..analysis.features import Feature, batch_features
from ..analysis.investigation import Investigation
from ..analysis.survey.verdicts import clean_batches
from ..analysis.trace.layout import identify
from ..jsonform import spelled
from ..results.sample import SampleRef
from ..store.capture import Capture
from ..store.rank import Batch
from ..store.tree import Tree, leaves

_Place = tuple[int | None, int | None, int | None]

_MAX_TRACED = 64
_MAX_SAMPLES_A_BATCH = 1 << 16
_INPUTS_SHOWN = 6
_IDENTITY_COLUMNS = ("rank", "step", "global_step", "phase")
_FAULT_COLUMNS = ("op", "module", "value", "bound")
_SAMPLE_COLUMNS = ("batch_row", "dataset_index", "stream_position", "source_index", "name")
_INTEGERS = (
    "global_step",
    "samples",
    "batch_row",
    "dataset_index",
    "stream_position",
    "source_index",
    "bound",
)


def table(rows: Sequence[Mapping[str, object]], columns: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame(list(rows), columns=columns, dtype=object)
    integers = [name for name in columns if name in _INTEGERS]
    rest = [name for name in columns if name not in (*_INTEGERS, "value", "module")]
    frame[rest] = frame[rest].infer_objects()
    return frame.astype(dict.fromkeys(integers, "Int64"))


def _identity(batch: Batch) -> dict[str, object]:
    return {column: getattr(batch, column) for column in _IDENTITY_COLUMNS}


def _first_tree(batch: Batch) -> Tree:
    if batch.calls:
        return batch.calls[0].inputs
    return batch.fetches[0].batch if batch.fetches else None


def batches_table(capture: Capture) -> pd.DataFrame:
    """Return a row for each batch: where it stands, and then its features."""
    rows = []
    for batch in capture.batches:
        shapes = [f"{leaf.name} {list(leaf.shape)}" for leaf in leaves(_first_tree(batch))]
        left_out = sum(call.left_out for call in batch.calls)
        left_out += sum(fetch.left_out for fetch in batch.fetches)
        rows.append(
            {
                **_identity(batch),
                "calls": len(batch.calls) + batch.dropped_calls,
                "samples": batch.fetches[0].size if batch.fetches else None,
                "inputs": ", ".join(shapes[:_INPUTS_SHOWN]),
                "bytes_left_out": left_out,
            }
        )
    summary = table(rows, [*_IDENTITY_COLUMNS, "calls", "samples", "inputs", "bytes_left_out"])
    return pd.concat([summary, _features_table(capture.batches)], axis="columns")


def _features_table(batches: list[Batch]) -> pd.DataFrame:
    rows = [batch_features(batch) for batch in batches]
    features = dict.fromkeys(feature for row in rows for feature in row)
    columns = {
        feature.name: _column(feature, [row.get(feature) for row in rows]) for feature in features
    }
    return pd.DataFrame(columns, index=range(len(rows)))


def _column(feature: Feature, values: list[float | None]) -> pd.Series:
    if feature.measure == "present":
        return pd.Series([value is not None for value in values])
    return pd.Series(pd.array(values))  # nullable, so that integers stay integers beside a gap


def samples_table(capture: Capture, investigation: Investigation | None) -> pd.DataFrame:
    """Return a row for each sample. ``culprit`` is null where no investigation has shown it."""
    blamed = _culprits(investigation) if investigation else {}
    rows = []
    for batch in capture.batches:
        for fetch in batch.fetches:
            for row in range(min(fetch.size or 0, _MAX_SAMPLES_A_BATCH)):
                sample = identify(fetch, row)
                is_culprit = _place_of(sample) in blamed[batch] if batch in blamed else None
                rows.append({**_identity(batch), **vars(sample), "culprit": is_culprit})
    samples = table(rows, [*_IDENTITY_COLUMNS, *_SAMPLE_COLUMNS, "culprit"])
    return samples.astype({"culprit": "boolean"})


def _place_of(sample: SampleRef) -> _Place:
    return sample.batch_row, sample.dataset_index, sample.stream_position


def _culprits(investigation: Investigation) -> dict[Batch, set[_Place]]:
    """Return the blamed samples of each batch that is clean, or whose fault was traced."""
    clean = clean_batches(investigation.verdicts)
    blamed: dict[Batch, set[_Place]] = {batch: set() for batch in clean}
    for fault in investigation.faults[:_MAX_TRACED]:
        if samples := investigation.study_of(fault).trace.samples:
            blamed[fault.batch] = set(map(_place_of, samples))
    return blamed


def bisection_table(investigation: Investigation) -> pd.DataFrame:
    """Return a row for each batch, and for a failing one a row for each sample that is to blame."""
    rows = []
    for verdict in investigation.verdicts:
        row = _identity(verdict.batch) | dict.fromkeys(_FAULT_COLUMNS) | {"status": verdict.status}
        if verdict.fault:
            finding = verdict.fault.finding
            value = spelled(finding.value)
            row.update(op=finding.op, module=finding.module, value=value, bound=finding.bound)
        rows.append(row)
    batches = table(rows, [*_IDENTITY_COLUMNS, "status", *_FAULT_COLUMNS])
    batches["fails"] = batches["status"] == "fails"
    failing = batches[batches["fails"]].sort_values(["step", "rank"])
    batches["first"] = batches.index.isin(failing.index[:1])
    samples = [
        {"rank": fault.batch.rank, "step": fault.batch.step, **vars(sample)}
        for fault in investigation.faults[:_MAX_TRACED]
        for sample in investigation.study_of(fault).trace.samples
    ]
    blamed = table(samples, ["rank", "step", *_SAMPLE_COLUMNS])
    blamed = blamed.astype({"rank": "int64", "step": "int64"})
    merged = batches.merge(blamed, on=["rank", "step"], how="left")
    return merged.sort_values(["step", "rank"], ignore_index=True)
