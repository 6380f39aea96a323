"""What each method of `datasets` does to rows.

A table that none of these made has no note, so its rows are unknown and never wrong.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .frames import frame_source, row_numbers
from .hf_maps import why_rows_are_lost
from .hf_rows import (
    FileLayout,
    Rows,
    dataset_rows,
    indices_of,
    joined,
    length_of,
    loaded,
    lost,
    measure_files,
    named,
    note,
    shifted,
    table_of,
    table_rows,
)

LAST_IMPORTED = "datasets.load"  # once this module has run, so have all that are named below

_LAYOUTS: dict[str, FileLayout] = {"json": "json-lines", "text": "every-line", "parquet": "parquet"}
_FILE_BUILDERS = (*_LAYOUTS, "csv", "arrow")
_SELECTING_OPTIONS = ("filters", "skiprows", "comment", "field")

BoundArguments = Mapping[str, Any]


class Method(NamedTuple):
    """A function of `datasets`, and how to note the rows of the Dataset that it returns."""

    module: str
    owner: str | None  # a class of the module
    name: str
    returned: Callable[[BoundArguments, Any], None]  # takes the arguments by name, and that Dataset


def _same_table_rows(arguments: BoundArguments, result: Any) -> None:
    before = arguments["self"]
    if table_of(result).num_rows == table_of(before).num_rows:
        note(result, table_rows(before))


def _column_cast(arguments: BoundArguments, result: Any) -> None:
    if hasattr(arguments["feature"], "decode_example"):  # any other cast is a map
        _same_table_rows(arguments, result)


def _sliced(arguments: BoundArguments, result: Any) -> None:
    before = arguments["self"]
    if indices_of(result) is not None:
        _same_table_rows(arguments, result)
    elif table_of(result) is not table_of(before):
        note(result, shifted(dataset_rows(before), int(arguments["start"])))


def _column_added(arguments: BoundArguments, result: Any) -> None:
    note(result, named(dataset_rows(arguments["self"]), result))


def _row_added(arguments: BoundArguments, result: Any) -> None:
    before = arguments["self"]
    note(result, joined([(table_rows(before), table_of(before).num_rows), (lost("untracked"), 1)]))


def _mapped(arguments: BoundArguments, result: Any) -> None:
    before = arguments["self"]
    if table_of(result) is table_of(before) or indices_of(result) is not None:
        return  # the function returned nothing, and the rows are the old ones
    rows = dataset_rows(before)
    if why := why_rows_are_lost(before, result, arguments):
        rows = lost(why, _data_path([before]))
    note(result, named(rows, result))


def _concatenated(arguments: BoundArguments, result: Any) -> None:
    parts = [part for part in arguments["dsets"] if length_of(part)]
    if not parts:
        return
    if arguments.get("axis", 0) != 0 and len(parts) > 1:
        note(result, named(lost("merged", _data_path(parts)), result))
    elif table_of(result).num_rows == sum(table_of(part).num_rows for part in parts):
        note(result, joined([(table_rows(part), table_of(part).num_rows) for part in parts]))


def _data_path(datasets: list[Any]) -> str | None:
    """Return the path that the rows came from, if each dataset's first and last agree on one."""
    ends = [dataset_rows(part)(row) for part in datasets for row in (0, length_of(part) - 1)]
    paths = {origin.data_path for origin in ends}
    return paths.pop() if len(paths) == 1 else None


def _made_in_memory(arguments: BoundArguments, result: Any) -> None:
    note(result, named(loaded("the Dataset as it was created"), result))


def _made_from_frame(arguments: BoundArguments, result: Any) -> None:
    frame = arguments["df"]
    note(result, named(loaded(frame_source(frame), numbers=row_numbers(frame)), result))


def _read_from_disk(arguments: BoundArguments, result: Any) -> None:
    path = os.fspath(arguments["dataset_path"])
    data_path = os.path.abspath(path) if os.path.exists(path) else None
    note(result, named(loaded("the saved dataset", data_path), result))


def _built(arguments: BoundArguments, result: Any) -> None:
    """`load_dataset` may be asked for slices of several splits, as in "train[10%:]+test"."""
    builder = arguments["self"]
    wanted = arguments["split"]
    instruction = sys.modules["datasets.arrow_reader"].ReadInstruction
    lengths = {name: split.num_examples for name, split in builder.info.splits.items()}
    if not isinstance(wanted, instruction):
        wanted = instruction.from_spec(str(wanted))
    parts: list[tuple[Rows, int]] = []
    for piece in wanted.to_absolute(lengths):
        start = piece.from_ or 0
        end = lengths[piece.splitname] if piece.to is None else piece.to
        split = _loaded_split(builder, piece.splitname, lengths[piece.splitname])
        parts.append((shifted(split, start), end - start))
    if sum(length for _, length in parts) == table_of(result).num_rows:
        note(result, named(joined(parts), result))


def _loaded_split(builder: Any, split: str, rows: int) -> Rows:
    source = f"the {split} split as it was loaded"
    paths = [os.fspath(path) for path in (builder.config.data_files or {}).get(split, [])]
    # An address is left out, since it may hold a token.
    are_local = bool(paths) and all(map(os.path.isabs, paths))
    if not are_local or builder.info.builder_name not in _FILE_BUILDERS:
        return loaded(source, os.path.abspath(builder.cache_dir))
    folders = {os.path.dirname(path) for path in paths}
    data_path = None
    if len(paths) == 1:
        data_path = paths[0]
    elif len(folders) == 1:
        data_path = folders.pop()
    if _selects_rows(builder.config) or paths[0].lower().endswith((".zip", ".tar")):
        return loaded(source, data_path)
    return loaded(source, data_path, measure_files(paths, _layout(builder), rows))


def _selects_rows(config: Any) -> bool:
    """Whether the loader's options make its rows other than the file's."""
    if any(getattr(config, option, None) is not None for option in _SELECTING_OPTIONS):
        return True
    drops_bad_rows = getattr(config, "on_bad_lines", "error") != "error"
    return drops_bad_rows or getattr(config, "sample_by", "line") != "line"


def _layout(builder: Any) -> FileLayout | None:
    if builder.info.builder_name != "csv":
        return _LAYOUTS.get(builder.info.builder_name)
    config = builder.config
    infers_header = config.header == "infer" and not (config.names or config.column_names)
    has_header = config.header == 0 or infers_header
    return "header-and-lines" if has_header and config.skip_blank_lines else None


def _of_dataset(returned: Callable[[BoundArguments, Any], None], *names: str) -> list[Method]:
    return [Method("datasets.arrow_dataset", "Dataset", name, returned) for name in names]


# Splitting, shuffling, sorting, filtering, casting and interleaving all go through these, or keep
# the table.
METHODS = [
    Method("datasets.builder", "DatasetBuilder", "_as_dataset", _built),
    *_of_dataset(_made_in_memory, "from_dict", "from_polars"),
    *_of_dataset(_made_from_frame, "from_pandas"),
    *_of_dataset(_read_from_disk, "load_from_disk"),
    *_of_dataset(_same_table_rows, "_new_dataset_with_indices", "flatten", "remove_columns"),
    *_of_dataset(_same_table_rows, "select_columns", "rename_column", "rename_columns"),
    *_of_dataset(_column_cast, "cast_column"),
    *_of_dataset(_sliced, "_select_contiguous"),
    *_of_dataset(_column_added, "add_column"),
    *_of_dataset(_row_added, "add_item"),
    *_of_dataset(_mapped, "map"),
    Method("datasets.arrow_dataset", None, "_concatenate_map_style_datasets", _concatenated),
    Method("datasets.combine", None, "_concatenate_map_style_datasets", _concatenated),
]
