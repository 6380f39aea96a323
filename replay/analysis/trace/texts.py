"""Evidence for which text became which row of ids."""

from __future__ import annotations

import zlib

import numpy as np

from ...store.records import FetchRecord
from ...store.tree import Tree, children
from ...text import OPENING_LETTERS, letters_of
from ..facts.tokens import Tokenizer

_LONGEST_PREFIX = 256  # letters that a template may put before a sample's text


def _strings(tree: Tree) -> list[str]:
    if isinstance(tree, str):
        return [tree]
    return [text for _, child in children(tree) for text in _strings(child)]


def samples_holding(fetch: FetchRecord, wanted: str) -> list[int]:
    """The samples whose text contains ``wanted``, in a batch that is a list of samples or holds such lists."""
    is_list_of_samples = fetch.collation == "custom" and len(children(fetch.batch)) == fetch.size
    columns = [fetch.batch]
    if not is_list_of_samples and not all(
        isinstance(child, str) for _, child in children(fetch.batch)
    ):
        columns = [child for _, child in children(fetch.batch)]
    holders = set()
    for column in columns:
        entries = children(column)
        if [key for key, _ in entries] == list(range(fetch.size or 0)):
            holders |= {
                sample
                for sample, entry in entries
                if any(wanted in text for text in _strings(entry))
            }
    return sorted(holders)


def _spell(row: np.ndarray, tokenizer: Tokenizer) -> str:
    return "".join(
        tokenizer.pieces(index for index in row.tolist() if not tokenizer.is_special(index))
    ).strip()


def owners_by_opening(
    rows: np.ndarray, fetch: FetchRecord, tokenizer: Tokenizer
) -> np.ndarray | None:
    """The sample behind each row, where each row spells out the opening of exactly one sample's text."""
    samples = fetch.samples or []
    openings = [
        {field.checksum for field in sample if field.kind == "text"} - {None} for sample in samples
    ]
    shared = set.intersection(*openings) if openings else set()
    owners = []
    for row in rows:
        letters = letters_of(_spell(row[: 2 * _LONGEST_PREFIX], tokenizer))
        starts = range(min(len(letters), _LONGEST_PREFIX))
        windows = {
            zlib.crc32(letters[start : start + OPENING_LETTERS].encode()) for start in starts
        } - shared
        found = [sample for sample, checksums in enumerate(openings) if checksums & windows]
        if len(found) != 1:
            return None
        owners += found
    return np.array(owners) if len(set(owners)) == len(samples) else None


def is_in_order_by_counts(
    rows: np.ndarray, fetch: FetchRecord, tokenizer: Tokenizer | None
) -> bool:
    """Whether some count of each row, of tokens or of letters, is exactly that of its sample plus one constant."""
    ends = np.unique(np.concatenate([rows[:, 0], rows[:, -1]]))
    filled = [(rows != filler).sum(1) for filler in ends]
    row_counts = list(filled)
    if tokenizer and rows.dtype.kind in "iu":
        texts = [_spell(row, tokenizer) for row in rows]
        row_counts += [
            np.array([len(text) for text in texts]),
            np.array([len(letters_of(text)) for text in texts]),
        ]
    is_full = max(filled, key=np.ptp) == rows.shape[1]
    return any(
        _agree(ours, theirs, is_full) for ours in row_counts for theirs in _sample_counts(fetch)
    )


def _sample_counts(fetch: FetchRecord) -> list[np.ndarray]:
    counts: dict[tuple[str, int], list[int]] = {}
    for sample in fetch.samples or ():
        for field in sample:
            for number, size in enumerate(field.shape):
                counts.setdefault((field.name, number), []).append(size)
    return [np.array(sizes) for sizes in counts.values() if len(sizes) == fetch.size]


def _agree(rows: np.ndarray, samples: np.ndarray, is_full: np.ndarray) -> bool:
    """A full row may have been truncated. Enough others must differ in length to tell the samples apart."""
    added = rows - samples
    exact = added == added.max()
    return bool((exact | is_full).all() and len(set(rows[exact])) >= min(3, len(rows)))
