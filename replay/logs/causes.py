"""Rank the usual causes of an assert by the log's frames, its warnings and its NaN metrics."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath

from ..cuda import usual_causes as usual
from ..cuda.usual_causes import UsualCause
from .frames import Frame, Table, tables_in

_NAN = re.compile(r"nan|NaN")
# 'loss': nan, loss=nan, loss: tensor(nan, ...), train/loss nan
_NAME_BEFORE = re.compile(
    r"(?<![\w/.-])(?P<name>[A-Za-z][\w/.-]{0,60})"
    r"(?P<separator>['\"]? ?[:=] *['\"]?| +(?:is )?)(?:tensor\(\[?)?-?$"
)
_USUAL_METRIC = re.compile(r"loss|norm|ppl|perplexity|reward|entropy", re.IGNORECASE)
_SETTING = re.compile(
    r"missing|fill|default|value|best|error|exception|warning|^na_", re.IGNORECASE
)
_CRASH = re.compile(r"\] Assertion |CUDA error: ")
_NUMBER_AFTER = r"['\"]? ?[:= ] *['\"]?(?:tensor\(\[?)?-?\.?\d"
_LOOKED_BACK = 90
_MOST_NAMES = 8
_MOST_IN_A_BLOCK = 64


KEYWORDS = ("maximum sequence length", "predefined maximum")
LENGTH_WARNING = re.compile(
    r"longer than the specified maximum sequence length|model's predefined maximum length"
)

_GENERATES = re.compile(
    r"(?:\w*_)?(?:generate|generation|beam_?search|greedy|autoregressive\w*)(?:_\w*)?"
    r"|_sample|_?(?:beam_decode|decode_(?:step|\w*tokens?)|sample_(?:sequence|text|tokens?))"
)
_MAKES_NO_TEXT = re.compile(
    r"anchor|batch|data|graph|image|label|mask|noise|plot|proposal|report|target|triplet"
)
_SERVES = re.compile(
    r"(?:^|[/\\])(?:vllm|sglang|lmdeploy|tensorrt_llm|text_generation_server"
    r"|uvicorn|fastapi|starlette|flask|gradio|\w*serv(?:e|er|ing))(?:[/\\]|\.py)"
)
_TRAINS = re.compile(
    r"(?<![a-z])(?:train(?:er|ing)?|fit|loss|criterion|backward|labels)(?![a-z])", re.IGNORECASE
)
_NEED_LABELS = (usual.LABEL, usual.IGNORE_LABEL, usual.BINARY_TARGET)
_EVALUATES = re.compile(
    r"evaluate|evaluation_loop|prediction_step|validate|validation_step|test_step|predict"
)
_ROTARY = re.compile(r"rotary|(?<![a-z])rope(?![a-z])", re.IGNORECASE)
_AT_THE_LOSS = re.compile(r"loss|criterion|backward", re.IGNORECASE)
_IN_A_LANGUAGE_MODEL = re.compile(r"transformers[/\\]+models|modeling_|input_ids|attention_mask")
_IGNORE_LABELS = (-100, -1, 255)


class NanMetrics:
    """The metrics whose last value before the crash is NaN.

    One that recovers, as under a loss scaler, is dropped.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._has_crashed = False

    def read(self, block: str) -> None:
        if self._has_crashed:
            return
        if ("Assertion" in block or "CUDA error" in block) and (crash := _CRASH.search(block)):
            block = block[: crash.start()]
            self._has_crashed = True
        last_nan: dict[str, int] = {}
        if "nan" in block or "NaN" in block:
            for nan in list(_NAN.finditer(block))[-_MOST_IN_A_BLOCK:]:
                if name := _name_of(block, nan):
                    last_nan[name] = nan.end()
        names = dict.fromkeys([*self.names, *last_nan])
        lasting = [name for name in names if not _recovers(name, block, last_nan.get(name, 0))]
        self.names = lasting[:_MOST_NAMES]

    def end_file(self) -> None:
        """Read the next file from its start: metrics are often in stdout, the crash in stderr."""
        self._has_crashed = False


def _name_of(block: str, nan: re.Match[str]) -> str | None:
    following = block[nan.end() : nan.end() + 1]
    if following.isalnum() or following == "_":
        return None
    before = block[max(nan.start() - _LOOKED_BACK, 0) : nan.start()]
    found = _NAME_BEFORE.search(before.rpartition("\n")[2])
    if found is None or _SETTING.search(found["name"]):
        return None
    is_assigned = ":" in found["separator"] or "=" in found["separator"]
    return found["name"] if is_assigned or _USUAL_METRIC.search(found["name"]) else None


def _recovers(name: str, block: str, start: int) -> bool:
    later = re.compile(rf"{re.escape(name)}(?<![\w/.-]{re.escape(name)}){_NUMBER_AFTER}")
    return later.search(block, start) is not None


@dataclass
class FaultClues:
    """What a log shows of where the fault was."""

    frames: Sequence[Frame] = ()
    # The frames lead to the faulty op itself: on a CPU, or with CUDA_LAUNCH_BLOCKING=1.
    is_exact: bool = False
    op: str | None = None  # the likeliest, or None if only the frames can tell
    value: int | None = None
    warned_of_length: bool = False
    nan_metrics: Sequence[str] = ()  # those that were NaN when the job crashed
    has_server_ranks: bool = False  # its processes are named as an inference server names them


def rank_causes(
    tiers: Iterable[Sequence[UsualCause]], clues: FaultClues
) -> tuple[list[UsualCause], list[str]]:
    """Return the causes, likeliest first, and notes on those left out.

    A cause never leaves its tier.
    """
    causes, notes = _ranked(tiers, clues)
    without_labels = [
        cause for cause in causes if replace(cause, evidence=None) not in _NEED_LABELS
    ]
    if without_labels and without_labels != causes and _is_inference_server(clues):
        causes = without_labels
        notes.append("The job is an inference server, which has no labels. That rules them out.")
    if clues.nan_metrics and all(cause.id != usual.NON_FINITE.id for cause in causes):
        notes.append(f"{_nan_evidence(clues)} An index that is computed from NaN can be anything.")
    if clues.op in ("index", "index_put"):
        causes = [
            replace(cause, check=usual.CACHE_CHECK) if cause.id == usual.LENGTH.id else cause
            for cause in causes
        ]
    return causes, notes


def _is_inference_server(clues: FaultClues) -> bool:
    """Whether the job only serves. A trainer may run a server's engine too, for its samples."""
    names = (
        f"{PureWindowsPath(frame.file).name} {frame.function} {frame.source}"
        for frame in clues.frames
    )
    if any(map(_TRAINS.search, names)):
        return False
    serves = (frame.function == "serve" or _SERVES.search(frame.file) for frame in clues.frames)
    return clues.has_server_ranks or any(serves)


def _nan_evidence(clues: FaultClues) -> str:
    return f"The log shows {', '.join(clues.nan_metrics)} as NaN before the crash."


def _ranked(
    tiers: Iterable[Sequence[UsualCause]], clues: FaultClues
) -> tuple[list[UsualCause], list[str]]:
    reasons = list(_reasons(clues))
    ranked: dict[UsualCause, UsualCause] = {}  # each cause, and the same with its evidence
    for tier in tiers:
        for cause, evidence in reasons:
            if cause in tier:
                ranked.setdefault(cause, replace(cause, evidence=evidence))
        for cause in tier:
            ranked.setdefault(cause, cause)
    table = _only_table(clues.frames)
    if table is None or table.cause not in ranked:
        return list(ranked.values()), []
    if clues.is_exact:
        note = f"The lookup that failed is {table.name}, which rules out the other tables."
        return [ranked[table.cause]], [note]
    if table.cause is usual.TOKEN:
        # CUDA reports late, so a later table may take the blame for this one, but not the other way
        # round.
        kept = [ranked[cause] for cause in ranked if cause not in (usual.LENGTH, usual.TOKEN_TYPE)]
        note = (
            f"The error came at {table.name}, the model's first lookup, "
            "which rules out positions and types."
        )
        return kept, [note]
    return list(ranked.values()), []


def _reasons(clues: FaultClues) -> Iterator[tuple[UsualCause, str]]:
    """Yield each cause that the log speaks for, with the evidence, strongest first."""
    value = clues.value
    if value in _IGNORE_LABELS:
        yield usual.IGNORE_LABEL, f"The index is {value}, which often marks a label to ignore."
        yield usual.LABEL, f"The label is {value}. If it means 'ignore', pass it as ignore_index."
    elif value is not None and value >= 0:
        yield usual.LABEL, f"The label {value} needs at least {value + 1} classes."
    if table := _only_table(clues.frames):
        yield table.cause, f"The traceback passes through {table.name}."
    if clues.warned_of_length:
        yield usual.LENGTH, "The log warns of a sequence that is longer than the model's maximum."
    if clues.nan_metrics:
        yield usual.NON_FINITE, _nan_evidence(clues)
        yield usual.NAN_IN_A_COLLECTIVE, _nan_evidence(clues)
    if evidence := _length_evidence(clues):
        yield usual.LENGTH, evidence
    if clues.op is None:
        yield from _nearby_causes(clues.frames)


def _length_evidence(clues: FaultClues) -> str | None:
    if any(_ROTARY.search(frame.function + frame.source) for frame in clues.frames):
        if clues.op == "index":
            return "The traceback passes through rotary positions, whose cache is indexed."
        return None  # such a model has no embedding table of positions
    functions = [frame.function for frame in clues.frames]
    for function in filter(_GENERATES.fullmatch, functions):
        if not _MAKES_NO_TEXT.search(function.partition("generate")[2]):
            return f"The error came inside {function}, where the sequence grows."
    if clues.op == "embedding" or _is_language_model(clues.frames):
        for function in filter(_EVALUATES.fullmatch, functions):
            return f"The error came inside {function}, whose data is often not truncated."
    return None


def _nearby_causes(frames: Sequence[Frame]) -> Iterator[tuple[UsualCause, str]]:
    """Yield the causes in what ran just before the error, which CUDA reports soon after the op."""
    own = [frame for frame in frames if not frame.is_plumbing]
    if own and _AT_THE_LOSS.search(own[-1].code):
        yield usual.LABEL, "The error came at or just after the loss."
    elif _is_language_model(own) and any(frame.function == "forward" for frame in own):
        evidence = "The error came inside the model's forward pass, which starts with its lookups."
        yield usual.TOKEN, evidence
        yield usual.LENGTH, evidence


def _is_language_model(frames: Sequence[Frame]) -> bool:
    return any(_IN_A_LANGUAGE_MODEL.search(frame.file + frame.source) for frame in frames)


def _only_table(frames: Sequence[Frame]) -> Table | None:
    """Return the innermost table that the frames call, unless its line calls several."""
    for frame in reversed(frames):
        if tables := tables_in(frame):
            return tables[0] if len(tables) == 1 else None
    return None
