"""Rank the causes of an assert by what the frames and the log's warnings say."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import NamedTuple

from ..cuda import usual_causes as usual
from ..cuda.usual_causes import Cause
from .frames import Frame
from .tables import Table, tables_in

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
    r"(?:^|[/\\])(?:vllm|sglang|lmdeploy|tensorrt_llm|text_generation_server|uvicorn|fastapi|starlette|flask|gradio"
    r"|\w*serv(?:e|er|ing))(?:[/\\]|\.py)"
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


@dataclass(frozen=True)
class Trail:
    """What a log shows of where the fault was."""

    frames: Sequence[Frame] = ()
    is_exact: bool = (
        False  # the frames lead to the faulty op itself: on a CPU, or with CUDA_LAUNCH_BLOCKING=1
    )
    op: str | None = None  # the likeliest, or None if only the frames can tell
    value: int | None = None
    warned_of_length: bool = False
    nan_metrics: Sequence[str] = ()  # those that were NaN when the job crashed
    has_server_ranks: bool = False  # its processes are named as an inference server names them


class Clue(NamedTuple):
    cause: Cause
    evidence: str


def rank_causes(tiers: Iterable[Sequence[Cause]], trail: Trail) -> tuple[list[Cause], list[str]]:
    """Return the causes, likeliest first, and notes on those left out. A cause never leaves its tier."""
    causes, notes = _ranked(tiers, trail)
    without_labels = [
        cause for cause in causes if replace(cause, evidence=None) not in _NEED_LABELS
    ]
    if without_labels and without_labels != causes and _is_inference_server(trail):
        causes = without_labels
        notes.append("The job is an inference server, which has no labels. That rules them out.")
    if trail.nan_metrics and all(cause.id != usual.NON_FINITE.id for cause in causes):
        notes.append(f"{_nan_evidence(trail)} An index that is computed from NaN can be anything.")
    if trail.op in ("index", "index_put"):
        causes = [
            replace(cause, check=usual.CACHE_CHECK) if cause.id == usual.LENGTH.id else cause
            for cause in causes
        ]
    return causes, notes


def _is_inference_server(trail: Trail) -> bool:
    """A trainer may run a server's engine too, to generate its samples."""
    names = (
        f"{PureWindowsPath(frame.file).name} {frame.function} {frame.source}"
        for frame in trail.frames
    )
    if any(map(_TRAINS.search, names)):
        return False
    serves = (frame.function == "serve" or _SERVES.search(frame.file) for frame in trail.frames)
    return trail.has_server_ranks or any(serves)


def _nan_evidence(trail: Trail) -> str:
    return f"The log shows {', '.join(trail.nan_metrics)} as NaN before the crash."


def _ranked(tiers: Iterable[Sequence[Cause]], trail: Trail) -> tuple[list[Cause], list[str]]:
    clues = _clues(trail)
    ranked: dict[Cause, Cause] = {}
    for tier in tiers:
        for clue in clues:
            if clue.cause in tier:
                ranked.setdefault(clue.cause, replace(clue.cause, evidence=clue.evidence))
        for cause in tier:
            ranked.setdefault(cause, cause)
    table = _only_table(trail.frames)
    if table is None or table.cause not in ranked:
        return list(ranked.values()), []
    if trail.is_exact:
        return [ranked[table.cause]], [
            f"The lookup that failed is {table.name}, which rules out the other tables."
        ]
    if table.cause is usual.TOKEN:
        # CUDA reports late, so a later table may take the blame for this one, but not the other way round.
        kept = [ranked[cause] for cause in ranked if cause not in (usual.LENGTH, usual.TOKEN_TYPE)]
        return kept, [
            f"The error came at {table.name}, the model's first lookup, which rules out positions and types."
        ]
    return list(ranked.values()), []


def _clues(trail: Trail) -> list[Clue]:
    """Return the clues, strongest first."""
    clues = []
    if trail.value in _IGNORE_LABELS:
        clues.append(
            Clue(
                usual.IGNORE_LABEL,
                f"The index is {trail.value}, which often marks a label to ignore.",
            )
        )
        clues.append(
            Clue(
                usual.LABEL,
                f"The label is {trail.value}. If it means 'ignore', pass it as ignore_index.",
            )
        )
    elif trail.value is not None and trail.value >= 0:
        clues.append(
            Clue(usual.LABEL, f"The label {trail.value} needs at least {trail.value + 1} classes.")
        )
    if table := _only_table(trail.frames):
        clues.append(Clue(table.cause, f"The traceback passes through {table.name}."))
    if trail.warned_of_length:
        clues.append(
            Clue(
                usual.LENGTH, "The log warns of a sequence that is longer than the model's maximum."
            )
        )
    if trail.nan_metrics:
        clues += [
            Clue(cause, _nan_evidence(trail))
            for cause in (usual.NON_FINITE, usual.NAN_IN_A_COLLECTIVE)
        ]
    clues += _length_clues(trail)
    if trail.op is None:
        clues += _nearness_clues(trail.frames)
    return clues


def _length_clues(trail: Trail) -> list[Clue]:
    is_rotary = any(_ROTARY.search(frame.function + frame.source) for frame in trail.frames)
    if is_rotary and trail.op == "index":
        return [
            Clue(
                usual.LENGTH,
                "The traceback passes through rotary positions, whose cache is indexed.",
            )
        ]
    if is_rotary:
        return []  # such a model has no embedding table of positions
    for frame in trail.frames:
        if _GENERATES.fullmatch(frame.function) and not _MAKES_NO_TEXT.search(
            frame.function.partition("generate")[2]
        ):
            return [
                Clue(
                    usual.LENGTH,
                    f"The error came inside {frame.function}, where the sequence grows.",
                )
            ]
    is_about_text = trail.op == "embedding" or _is_language_model(trail.frames)
    for frame in trail.frames:
        if is_about_text and _EVALUATES.fullmatch(frame.function):
            return [
                Clue(
                    usual.LENGTH,
                    f"The error came inside {frame.function}, whose data is often not truncated.",
                )
            ]
    return []


def _nearness_clues(frames: Sequence[Frame]) -> list[Clue]:
    """CUDA reports an assert soon after the op, so what ran just before is the likeliest."""
    own = [frame for frame in frames if not frame.is_plumbing]
    if not own:
        return []
    if _AT_THE_LOSS.search(own[-1].code):
        return [Clue(usual.LABEL, "The error came at or just after the loss.")]
    if _is_language_model(own) and any(frame.function == "forward" for frame in own):
        evidence = "The error came inside the model's forward pass, which starts with its lookups."
        return [Clue(usual.TOKEN, evidence), Clue(usual.LENGTH, evidence)]
    return []


def _is_language_model(frames: Sequence[Frame]) -> bool:
    return any(_IN_A_LANGUAGE_MODEL.search(frame.file + frame.source) for frame in frames)


def _only_table(frames: Sequence[Frame]) -> Table | None:
    """Return the innermost table that the frames call, or None if there is none or its line calls several."""
    for frame in reversed(frames):
        if tables := tables_in(frame):
            return tables[0] if len(tables) == 1 else None
    return None
