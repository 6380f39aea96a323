"""Follow rows from the dataset that a DataLoader was given down to the data that the user loaded.

Datasets come in layers, such as the user's class around a Subset of a `datasets` table. Each layer
turns its rows into rows of the next. A library's layer is known by its class. For the user's own,
`lookups` reads what `__getitem__` does with its index: `self.data[self.order[index]]` leads from
row 3 to row `order[3]` of `data`. At a layer that is not understood, the row is given up as
"custom", since a wrong row is worse than none.

Paths in these origins are as the job spells them. `lineage` makes them fit to store.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ...frameworks.data import hf_rows
from ...frameworks.data.fastai_loaders import item_origins
from ...frameworks.data.frames import frame_origins, is_frame
from ...frameworks.data.names import TargetFileName, best_name, name_of
from ...frameworks.data.selections import Pick, Unselected, selector_for, whole_numbers
from ...frameworks.peek import attributes, inherits, is_a, is_exactly, method
from ...results.sample import SampleOrigin
from .lookups import Lookup, Path, lookups_of

_MOST_LAYERS = 16
_ORDER_WORD = re.compile(
    r"(?<![a-z])(indices|indexes|idxs?|inds|order|perm|permutation|index_map)(?![a-z])"
)
_BY_POSITION = {"iloc", "iat", "values", "array"}
_OWN_CODE = SampleOrigin(trail_ends="custom")


class _Held(NamedTuple):
    """Something that a dataset looks up, and the steps of the lookup that lie inside it."""

    value: Any
    field: str
    rest: Path
    column: str | int | None


def trace_rows(dataset: Any, rows: list[int], layers: int = _MOST_LAYERS) -> list[SampleOrigin]:
    """Return the origin of each row. No code of the user's runs."""
    if not layers or min(rows) < 0:
        return [_OWN_CODE] * len(rows)
    if type(dataset) is Unselected:
        return [SampleOrigin(row, source=f"the {dataset.label}") for row in rows]
    if inherits(dataset, "__getitem__", "datasets.arrow_dataset", "Dataset"):
        return list(map(hf_rows.dataset_rows(dataset), rows))
    if select := selector_for(dataset):
        picks = select(dataset, rows)
        return [_OWN_CODE] * len(rows) if picks is None else _follow(picks, layers - 1)
    if _is_sequence(dataset):
        names = _names([_Held(dataset, "", (), None)], rows)
        source = f"the {type(dataset).__name__}"
        return [SampleOrigin(row, name, source=source) for row, name in zip(rows, names)]
    return item_origins(dataset, rows) or _own_origins(dataset, rows, layers - 1)


def _follow(picks: list[Pick], layers: int) -> list[SampleOrigin]:
    """Return the origin of each pick. Those of one dataset are traced together."""
    groups: dict[tuple[int, int | None], list[int]] = {}
    for at, pick in enumerate(picks):
        groups.setdefault((id(pick.dataset), pick.part), []).append(at)
    origins = [_OWN_CODE] * len(picks)
    for (_, part), members in groups.items():
        found = trace_rows(picks[members[0]].dataset, [picks[at].row for at in members], layers)
        for at, origin in zip(members, found):
            if part is not None and origin.source is not None:
                source = f"{origin.source} (datasets[{part}] of a ConcatDataset)"
                origin = origin._replace(source=source)
            origins[at] = origin
    return origins


def _own_origins(dataset: Any, rows: list[int], layers: int) -> list[SampleOrigin]:
    """Return the origins in a dataset of the user's own, or of a library that has no entry."""
    cls: type = type(dataset)
    every_lookup = lookups_of(cls)
    if every_lookup is None:
        return [_OWN_CODE] * len(rows)
    order = _order_of(dataset, every_lookup)
    if order is not None:
        picked = whole_numbers(_resolve(dataset, Lookup(order)).value, rows)
        if picked is None or min(picked) < 0:
            return [_OWN_CODE] * len(rows)
        rows = picked
    lookups = [lookup for lookup in every_lookup if lookup.through == order]
    held = [_resolve(dataset, lookup) for lookup in lookups]

    inner = {id(item.value): item.value for item in held if _is_dataset(item.value)}
    if len(inner) > 1:
        return [SampleOrigin(trail_ends="merged")] * len(rows)
    if inner:
        return trace_rows(inner.popitem()[1], rows, layers)
    frames = [item for item in held if is_frame(item.value)]
    if frames:
        return _frame_origins(frames, rows)

    names = _names(held, rows)
    if order is None and _may_select(dataset, every_lookup):
        return [SampleOrigin(name=name, trail_ends="custom") for name in names]
    if not any(names):
        names = _reader_names(held, rows, layers)
    # A dataset that looks up nothing but a file finds its labels in there.
    if len({lookup.path for lookup in lookups}) == 1 and not any(map(_holds_records, held)):
        names = [TargetFileName(name) if name and name.endswith(".npy") else name for name in names]
    path = _mapped_file(dataset)
    source = f"the {cls.__name__}"
    return [
        SampleOrigin(row, name, data_path=path, source=source) for row, name in zip(rows, names)
    ]


def _order_of(dataset: Any, lookups: list[Lookup]) -> Path | None:
    """Return the list of row numbers that every lookup goes through, as in a home-made Subset."""
    direct = {lookup.path for lookup in lookups if lookup.through is None}
    if len(direct) != 1:
        return None
    order = direct.pop()
    targets = [_resolve(dataset, lookup).value for lookup in lookups if lookup.through == order]
    if any(_is_dataset(target) or is_frame(target) for target in targets):
        return order
    # `self.classes[self.labels[index]]` has the same form, so the list's name must say what it is.
    if any(map(_is_sequence, targets)) and _ORDER_WORD.search(order[-1].lower()):
        return order
    return None


def _may_select(dataset: Any, lookups: list[Lookup]) -> bool:
    """Whether the dataset may select from other rows that it holds, in a way not followed."""
    if hf_rows.is_dataset(dataset):
        return True
    direct = {lookup.path for lookup in lookups if lookup.through is None}
    if direct and direct == {lookup.through for lookup in lookups if lookup.through}:
        targets = [_resolve(dataset, lookup).value for lookup in lookups if lookup.through]
        if not all(type(target) is dict for target in targets):  # a dict is read by id, not by row
            return True
    for field, value in attributes(dataset).items():
        first = value[0] if type(value) in (list, tuple) and value else value
        if _is_dataset(first) or (_is_sequence(value) and _ORDER_WORD.search(field.lower())):
            return True
    return False


def _resolve(dataset: Any, lookup: Lookup) -> _Held:
    value = dataset
    field = ""
    for at, step in enumerate(lookup.path):
        if at and (is_frame(value) or hf_rows.is_dataset(value)):
            return _Held(value, field, lookup.path[at:], lookup.column)
        members = value if type(value) is dict else attributes(value)
        value = members.get(step)
        field = step
    return _Held(value, field, (), lookup.column)


def _is_dataset(value: Any) -> bool:
    is_table = hf_rows.is_dataset(value) or is_a(value, "datasets.arrow_dataset", "Column")
    return is_table or is_a(value, "torch.utils.data.dataset", "Dataset")


def _is_sequence(value: Any) -> bool:
    if type(value) in (list, tuple, range):
        return True
    return is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor")


def _holds_records(item: _Held) -> bool:
    return type(item.value) in (list, tuple) and type(item.value[0]) in (list, tuple, dict)


def _frame_origins(frames: list[_Held], rows: list[int]) -> list[SampleOrigin]:
    first = frames[0]
    columns: list[str | int] = []
    for item in frames:
        if item.value is first.value:
            columns += item.rest
            if item.column is not None:
                columns.append(item.column)
    by_label = _BY_POSITION.isdisjoint(first.rest)
    return frame_origins(first.value, rows, by_label, columns)


def _names(held: list[_Held], rows: list[int]) -> list[str | None]:
    lists = [item for item in held if _may_hold_names(item.value)]
    if not lists:
        return [None] * len(rows)
    return [best_name(_entry_name(item, row) for item in lists) for row in rows]


def _may_hold_names(value: Any) -> bool:
    if is_exactly(value, "numpy", "ndarray"):
        return value.dtype.kind in "UO"
    return type(value) in (list, tuple)


def _entry_name(item: _Held, row: int) -> str | None:
    entry = item.value[row]
    if type(entry) is int:  # `self.ids` may well be token ids
        return None
    return name_of(entry, item.field)


def _reader_names(held: list[_Held], rows: list[int], layers: int) -> list[str | None]:
    """Return the names that a helper object gives, such as the reader in timm's ImageDataset."""
    for item in held:
        if method(type(item.value), "__getitem__") and not _is_sequence(item.value):
            return [origin.name for origin in trace_rows(item.value, rows, layers)]
    return [None] * len(rows)


def _mapped_file(dataset: Any) -> str | None:
    mapped = [value for value in attributes(dataset).values() if is_a(value, "numpy", "memmap")]
    return str(mapped[0].filename) if len(mapped) == 1 and mapped[0].filename else None
