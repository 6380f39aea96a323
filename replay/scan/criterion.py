"""What makes a sample hit the diagnosed fault."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from ..results.finding import Allowed

TOKEN_COLUMNS = ("input_ids", "tokens", "ids")
LABEL_COLUMNS = ("labels", "label", "targets", "target", "label_ids", "ner_tags")
_DECODER_FIELD = re.compile(r"labels?|targets?|(target|tgt|decoder)_\w+")
_MADE_BY_COLLATORS = ("mask", "position_ids", "token_type_ids")


@dataclass(frozen=True)
class Criterion:
    """A test on one field of a sample.

    ``range``: a value is outside ``low..high`` (inclusive, NaN counts) and is not ``ignore``.
    ``length``: the field has more than ``high`` elements.
    ``count``: the value ``marker`` occurs more than ``high`` times.
    """

    kind: Literal["range", "length", "count"]
    columns: tuple[str, ...]  # names that the field may have in a data file, likeliest first
    high: float
    low: float = 0
    ignore: int | None = None
    marker: int | None = None
    field: str | None = None  # the field's path in a DataLoader's batch
    note: str | None = None  # what a scan of stored data cannot see
    # The index that broke the range. It tells a flat file's sign, and which tokenizer it was.
    value: int | None = None
    # Whether the field holds a tokenizer's ids. None: it does if it may be called input_ids.
    tokens: bool | None = None
    sample_axes: int | None = None  # of one sample's field: 0 for a label, 2 for a mask
    bound: int | None = None  # the size that sets ``high``
    is_of_a_fault: bool = True  # otherwise it is what a model needs of its input
    needs_own_column: bool = False  # a file without columns holds another of the model's inputs
    wrong_mend: str | None = None  # why dropping the offenders is the wrong mend, where it is
    doubts: tuple[str, ...] = ()  # why the test could miss an offender
    added: int = 0  # tokens that a sample gains on its way to the model. ``high`` allows for them
    recorded: tuple[tuple[int, ...], ...] = ()  # for a length: some of the job's own samples
    # For a range: the row and value of some of the job's samples, until the files bear them out.
    seen: tuple[tuple[int, int], ...] = ()
    shift: int = 0  # by which a stored value is higher than the job's. The range allows for it

    @property
    def allowed(self) -> Allowed:
        return Allowed(self.low, self.high, self.ignore)

    @property
    def stored_columns(self) -> tuple[str, ...]:
        """The names to look for in a file.

        A sample has several sequences, and only one of them was too long.
        """
        name = (self.field or "").rpartition(".")[2]
        if self.kind != "length" or not name.isidentifier():
            return self.columns
        usual = ("labels",) if _DECODER_FIELD.fullmatch(name) else self.columns
        return usual if name.endswith(_MADE_BY_COLLATORS) else distinct(name, *usual)

    @property
    def holds_tokens(self) -> bool:
        return "input_ids" in self.columns if self.tokens is None else self.tokens

    @property
    def reads_text(self) -> bool:
        """Whether text can be tested. Placeholders only get their number from a processor."""
        return self.holds_tokens and self.kind != "count"

    def allows(self, value: float) -> bool:
        return self.low <= value <= self.high or value == self.ignore

    def of_tokens(self) -> Criterion:
        """Return this test for a field that the user says holds a tokenizer's ids."""
        return replace(self, columns=distinct(*self.columns, *TOKEN_COLUMNS), tokens=True)

    def with_added(self, tokens: int) -> Criterion:
        """Return this length test for samples that gain so many more tokens."""
        return replace(self, high=self.high - tokens, added=self.added + tokens)

    def shifted(self, shift: int) -> Criterion:
        """Return this range test for values that are known to be stored so much higher."""
        return replace(self, low=self.low + shift, high=self.high + shift, shift=shift, seen=())

    def marker_meaning(self, value: float) -> str | None:
        """Return what an offender likely is, if it is a marker that no table should grow for."""
        if self.kind != "range":
            return None
        for bits, negative in itertools.product((16, 32, 64), (-1, -100)):
            if value == 2**bits + negative and self.high < 0.99 * value:
                return f"{negative} stored as uint{bits}"
        if value == 255 and self.high < 200 and set(self.columns) & set(LABEL_COLUMNS):
            return "the usual mark of a label to ignore, or of a mask's foreground"
        return None

    def size_needed(self, largest: float | None) -> int | None:
        """Return the bound that would let ``largest`` pass, where a larger one would."""
        if self.bound is None or largest is None or not self.high < largest < math.inf:
            return None
        if self.marker_meaning(largest):
            return None
        return self.bound + int(largest - self.high)

    def describe(self) -> str:
        high = f"{self.high:.15g}"
        if self.kind == "length":
            return f"is longer than {high}"
        if self.kind == "count":
            return f"holds {self.marker} more than {high} times"
        outside = f"has a value outside {self.low:.15g}..{high}"
        return outside if self.ignore is None else f"{outside}, other than {self.ignore}"


def distinct(*names: str | None) -> tuple[str, ...]:
    """Return each name once, in order, without the empty ones."""
    return tuple(dict.fromkeys(filter(None, names)))


def criteria_for_column(criteria: list[Criterion], column: str) -> list[Criterion]:
    """Return the tests of the input that a column is named after, or else of the first input."""
    if named := [test for test in criteria if column in test.stored_columns]:
        return [test for test in named if test.field == named[0].field]
    return [test for test in criteria if not test.needs_own_column]
