"""Follow rows from the dataset that a DataLoader was given down to the data that the user loaded."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ...frameworks.data import hf_rows
from ...frameworks.data.fastai_loaders import item_places
from ...frameworks.data.frames import frame_places, is_frame
from ...frameworks.data.names import Name, best_name, name_of
from ...frameworks.data.peek import attributes, is_a, is_exactly, library_class, method
from ...frameworks.data.place import Place
from ...frameworks.data.selections import Pick, Whole, selector_for, whole_numbers
from .lookups import Lookup, Path, reading_of

_MOST_LAYERS = 16
_ORDER_WORD = re.compile(
    r"(?<![a-z])(indices|indexes|idxs?|inds|order|perm|permutation|index_map)(?![a-z])"
)
_BY_POSITION = {"iloc", "iat", "values", "array"}
_OWN_CODE = Place(trail_ends="custom")


class _Held(NamedTuple):
    """Something that a dataset looks up, and the steps of the lookup that lie inside it."""

    value: Any
    field: str
    rest: Path
    column: str | int | None


def places_of(dataset: Any, rows: list[int], layers: int = _MOST_LAYERS) -> list[Place]:
    """Return the place of each row. No code of the user's runs."""
    if not layers or min(rows) < 0:
        return [_OWN_CODE] * len(rows)
    if type(dataset) is Whole:
        return [Place(row, f"the {dataset.label}") for row in rows]
    if _is_plain_table(dataset):
        trail = hf_rows.dataset_rows(dataset)
        return [trail.place(row) for row in rows]
    if select := selector_for(dataset):
        picks = select(dataset, rows)
        return [_OWN_CODE] * len(rows) if picks is None else _follow(picks, layers - 1)
    if _is_sequence(dataset):
        names = _names([_Held(dataset, "", (), None)], rows)
        return [Place(row, f"the {type(dataset).__name__}", name) for row, name in zip(rows, names)]
    return item_places(dataset, rows) or _own_places(dataset, rows, layers - 1)


def _is_plain_table(dataset: Any) -> bool:
    owner, _ = method(type(dataset), "__getitem__") or (None, None)
    return owner is not None and owner is library_class("datasets.arrow_dataset", "Dataset")


def _follow(picks: list[Pick], layers: int) -> list[Place]:
    groups: dict[tuple[int, int | None], list[int]] = {}
    for at, pick in enumerate(picks):
        groups.setdefault((id(pick.dataset), pick.part), []).append(at)
    places = [_OWN_CODE] * len(picks)
    for (_, part), members in groups.items():
        found = places_of(picks[members[0]].dataset, [picks[at].row for at in members], layers)
        for at, place in zip(members, found):
            if part is not None and place.source is not None:
                place = place._replace(
                    source=f"{place.source} (datasets[{part}] of a ConcatDataset)"
                )
            places[at] = place
    return places


def _own_places(dataset: Any, rows: list[int], layers: int) -> list[Place]:
    """Return the places in a dataset of the user's own, or of a library that has no entry."""
    lost = [_OWN_CODE] * len(rows)
    cls: type = type(dataset)
    reading = reading_of(cls)
    if reading.changes_index:
        return lost
    lookups = list(reading.lookups)
    order = _order_of(dataset, lookups)
    if order is not None:
        lookups = [lookup for lookup in lookups if lookup.through == order.path]
        picked = whole_numbers(_resolve(dataset, order).value, rows)
        if picked is None or min(picked) < 0:
            return lost
        rows = picked
    else:
        lookups = [lookup for lookup in lookups if lookup.through is None]
    held = [_resolve(dataset, lookup) for lookup in lookups]

    inner = {id(item.value): item.value for item in held if _is_dataset(item.value)}
    if len(inner) > 1:
        return [Place(trail_ends="merged")] * len(rows)
    if inner:
        return places_of(inner.popitem()[1], rows, layers)
    frames = [item for item in held if is_frame(item.value)]
    if frames:
        return _frame_places(frames, rows)

    names = _names(held, rows)
    if order is None and _may_select(dataset, reading.lookups):
        return [Place(name=name, trail_ends="custom") for name in names]
    source, data_path = f"the {cls.__name__}", _mapped_file(dataset)
    if not any(names):
        names = _reader_names(held, rows, layers)
    # A dataset that looks up nothing but a file finds its labels in there.
    is_only_lookup = len({lookup.path for lookup in lookups}) == 1 and not any(
        _holds_records(item) for item in held
    )
    if is_only_lookup:
        names = [
            name._replace(is_target=True) if name and name.text.endswith(".npy") else name
            for name in names
        ]
    return [Place(row, source, name, data_path=data_path) for row, name in zip(rows, names)]


def _order_of(dataset: Any, lookups: list[Lookup]) -> Lookup | None:
    """Return the list of row numbers that every lookup goes through, as in a Subset written by hand."""
    direct = {lookup.path for lookup in lookups if lookup.through is None}
    if len(direct) != 1:
        return None
    order = Lookup(direct.pop())
    targets = [
        _resolve(dataset, lookup).value for lookup in lookups if lookup.through == order.path
    ]
    if any(_is_dataset(target) or is_frame(target) for target in targets):
        return order
    # `self.classes[self.labels[index]]` has the same form, so here the list's name must say what it is.
    if any(map(_is_sequence, targets)) and _ORDER_WORD.search(order.path[-1].lower()):
        return order
    return None


def _may_select(dataset: Any, lookups: tuple[Lookup, ...]) -> bool:
    """Whether the dataset's rows may be a selection from other rows that it holds, in a way that was not followed."""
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
    value, field = dataset, ""
    for at, step in enumerate(lookup.path):
        if at and (is_frame(value) or hf_rows.is_dataset(value)):
            return _Held(value, field, lookup.path[at:], lookup.column)
        members = value if type(value) is dict else attributes(value)
        value, field = members.get(step), step
    return _Held(value, field, (), lookup.column)


def _is_dataset(value: Any) -> bool:
    is_table = hf_rows.is_dataset(value) or is_a(value, "datasets.arrow_dataset", "Column")
    return is_table or is_a(value, "torch.utils.data.dataset", "Dataset")


def _is_sequence(value: Any) -> bool:
    return (
        type(value) in (list, tuple, range)
        or is_a(value, "numpy", "ndarray")
        or is_a(value, "torch", "Tensor")
    )


def _holds_records(item: _Held) -> bool:
    return type(item.value) in (list, tuple) and type(item.value[0]) in (list, tuple, dict)


def _frame_places(frames: list[_Held], rows: list[int]) -> list[Place]:
    first = frames[0]
    columns: list[str | int] = []
    for item in frames:
        if item.value is first.value:
            columns += [*item.rest, *([] if item.column is None else [item.column])]
    return frame_places(first.value, rows, not _BY_POSITION.intersection(first.rest), columns)


def _names(held: list[_Held], rows: list[int]) -> list[Name | None]:
    lists = [item for item in held if _may_hold_names(item.value)]
    if not lists:
        return [None] * len(rows)
    return [best_name(_entry_name(item, row) for item in lists) for row in rows]


def _may_hold_names(value: Any) -> bool:
    return type(value) in (list, tuple) or (
        is_exactly(value, "numpy", "ndarray") and value.dtype.kind in "UO"
    )


def _entry_name(item: _Held, row: int) -> Name | None:
    entry = item.value[row]
    return (
        None if type(entry) is int else name_of(entry, item.field)
    )  # `self.ids` may well be token ids


def _reader_names(held: list[_Held], rows: list[int], layers: int) -> list[Name | None]:
    """Return the names that a helper object gives, such as the reader inside timm's ImageDataset."""
    for item in held:
        if method(type(item.value), "__getitem__") and not _is_sequence(item.value):
            return [place.name for place in places_of(item.value, rows, layers)]
    return [None] * len(rows)


def _mapped_file(dataset: Any) -> str | None:
    mapped = [value for value in attributes(dataset).values() if is_a(value, "numpy", "memmap")]
    return str(mapped[0].filename) if len(mapped) == 1 and mapped[0].filename else None
