"""Measure how many tokens the job adds to a stored row before its loader yields it.

A prompt template, a separator or an end token makes each sample longer than its row, so a row
that fits on its own can still outrun the model. The capture holds some samples as they were
yielded, but not always which rows they were. So each is matched by content, to the longest row
whose tokens it holds, and what is left of the sample is what the job added.

A short row can also lie in a sample by chance, most of all when the sample's true row is not in
these files. So a match counts only if the others bear it out: most of them leave as many tokens,
or it leaves only tokens that all of them leave, as a template's are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .chunks import Chunk, starts_of
from .criterion import Criterion

_SEAM_TOKENS = 4  # text is cut into other tokens where a template touches it
_ENOUGH_MATCHES = 4  # that all leave the same tokens, to stop reading
_COST_OF_A_MISSING_TOKEN = 4
_NOT_FOUND = (
    "None of the job's recorded samples was found in these rows, so what the job adds to a row, "
    "such as a template, is unknown. Scan the job's own data with them, or use crash.scan(loader)."
)
_VARIES = (
    "The job adds more to some rows than to others, so a shorter row may be too long as well. "
    "Name every column that it reads with --column a+b, or use crash.scan(loader)."
)


class _LengthMatch(NamedTuple):
    """A stored row that a recorded sample may have been made from."""

    row: tuple[int, ...]
    left: Counter[int]  # the sample's tokens that the row lacks
    added: int
    score: int

    @property
    def is_most_of_sample(self) -> bool:
        return len(self.row) >= self.added


def with_template_length(criterion: Criterion, chunks: Iterable[Chunk]) -> Criterion:
    """Return a length test that allows for the most that the job was seen to add to a row."""
    matches = _matches(criterion.recorded, chunks)
    likely = [match for match in matches if match.is_most_of_sample]
    trusted = _confirmed(matches, len(criterion.recorded))
    measured = trusted or likely
    if not measured:
        return replace(criterion, doubts=(*criterion.doubts, _NOT_FOUND))
    added = [match.added for match in measured]
    seen = added + [match.added for match in likely]
    if max(seen) - min(seen) > _SEAM_TOKENS or max(seen) > max(added):
        criterion = replace(criterion, doubts=(*criterion.doubts, _VARIES))
    return criterion.with_added(max(added))


def _matches(recorded: tuple[tuple[int, ...], ...], chunks: Iterable[Chunk]) -> list[_LengthMatch]:
    """Return the best match of each sample that has one."""
    samples = [(Counter(sample), len(sample)) for sample in recorded]
    best: dict[int, _LengthMatch] = {}
    for chunk in chunks:
        for row in _candidates(chunk, recorded):
            tokens = Counter(row)
            for number, (sample, length) in enumerate(samples):
                known = best.get(number)
                if len(row) > length + _slack(len(row)) or (known and len(row) <= known.score):
                    continue
                missing = (tokens - sample).total()
                score = len(row) - _COST_OF_A_MISSING_TOKEN * missing
                if missing <= _slack(len(row)) and (known is None or score > known.score):
                    best[number] = _LengthMatch(row, sample - tokens, length - len(row), score)
        likely = [match for match in _one_a_row(best.values()) if match.is_most_of_sample]
        agree = all(match.left == likely[0].left for match in likely)
        if agree and len(likely) >= _ENOUGH_MATCHES:
            break
    return _one_a_row(best.values())


def _candidates(chunk: Chunk, recorded: tuple[tuple[int, ...], ...]) -> Iterator[tuple[int, ...]]:
    """Yield the distinct sequences that are short enough, and made of the samples' tokens."""
    values = chunk.content.values
    levels = chunk.content.levels
    if not levels or values.dtype.kind not in "iu":
        return
    starts = levels[-1]
    lengths = np.diff(starts)
    is_foreign = ~np.isin(values, np.concatenate(recorded))
    foreign = np.diff(starts_of(is_foreign)[starts])
    longest = max(map(len, recorded))
    fits = (lengths > 0) & (lengths <= longest + _slack(lengths)) & (foreign <= _slack(lengths))
    rows = (tuple(values[starts[at] : starts[at + 1]].tolist()) for at in np.flatnonzero(fits))
    yield from dict.fromkeys(rows)


def _slack(length: int | np.ndarray) -> np.ndarray:
    """Return how many of a row's tokens its sample may lack."""
    return np.minimum(length // 3, _SEAM_TOKENS + length // 50)


def _one_a_row(matches: Iterable[_LengthMatch]) -> list[_LengthMatch]:
    """Return each row's closest match: it is the true row of one sample at most."""
    closest_last = sorted(matches, key=lambda match: (match.score, -match.added))
    return list({match.row: match for match in closest_last}.values())


def _confirmed(matches: list[_LengthMatch], samples: int) -> list[_LengthMatch]:
    """Return the matches that the others bear out."""
    if len(matches) < 2:
        return matches if samples == 1 else []
    usual, times = Counter(match.added for match in matches).most_common(1)[0]
    template = set.intersection(*(set(match.left) for match in matches))

    def is_confirmed(match: _LengthMatch) -> bool:
        if match.added == usual and times * 2 > len(matches):
            return True
        others = sum(count for token, count in match.left.items() if token not in template)
        return others <= _SEAM_TOKENS and (bool(template) or match.added <= _SEAM_TOKENS)

    return list(filter(is_confirmed, matches))
