"""What each method of `datasets` does to rows. A table that none of these made has no trail, so none is wrong."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .frames import row_numbers
from .hf_maps import why_rows_are_lost
from .hf_rows import (
    Joined,
    Loaded,
    Lost,
    Named,
    Rows,
    Shifted,
    dataset_rows,
    indices_of,
    length_of,
    note,
    table_of,
    table_rows,
)
from .text_files import Layout, measure_files

LAST_IMPORTED = "datasets.load"  # once this module has run, so have all that are named below

Arguments = Mapping[str, Any]


class Method(NamedTuple):
    module: str
    owner: str | None  # a class of the module
    name: str
    returned: Callable[
        [Arguments, Any], None
    ]  # called with the arguments, by name, and the Dataset that came back


def _same_table_rows(arguments: Arguments, result: Any) -> None:
    before = arguments["self"]
    if table_of(result).num_rows == table_of(before).num_rows:
        note(result, table_rows(before))


def _column_cast(arguments: Arguments, result: Any) -> None:
    if hasattr(arguments["feature"], "decode_example"):  # any other cast is a map
        _same_table_rows(arguments, result)


def _sliced(arguments: Arguments, result: Any) -> None:
    before = arguments["self"]
    if indices_of(result) is not None:
        _same_table_rows(arguments, result)
    elif table_of(result) is not table_of(before):
        note(result, Shifted(dataset_rows(before), int(arguments["start"])))


def _column_added(arguments: Arguments, result: Any) -> None:
    note(result, Named(dataset_rows(arguments["self"]), table_of(result)))


def _row_added(arguments: Arguments, result: Any) -> None:
    before = arguments["self"]
    note(result, Joined([(table_rows(before), table_of(before).num_rows), (Lost("untracked"), 1)]))


def _mapped(arguments: Arguments, result: Any) -> None:
    before = arguments["self"]
    if table_of(result) is table_of(before) or indices_of(result) is not None:
        return  # the function returned nothing, and the rows are the old ones
    rows = dataset_rows(before)
    if why := why_rows_are_lost(before, result, arguments):
        rows = Lost(why, _data_path([before]))
    note(result, Named(rows, table_of(result)))


def _concatenated(arguments: Arguments, result: Any) -> None:
    parts = [part for part in arguments["dsets"] if length_of(part)]
    if not parts:
        return
    if arguments.get("axis", 0) != 0 and len(parts) > 1:
        note(result, Named(Lost("merged", _data_path(parts)), table_of(result)))
    elif table_of(result).num_rows == sum(table_of(part).num_rows for part in parts):
        note(result, Joined([(table_rows(part), table_of(part).num_rows) for part in parts]))


def _data_path(datasets: list[Any]) -> str | None:
    """Return the path that the datasets' rows came from, if their first and last rows agree on one."""
    ends = [dataset_rows(part).place(row) for part in datasets for row in (0, length_of(part) - 1)]
    paths = {place.data_path for place in ends}
    return paths.pop() if len(paths) == 1 else None


def _made_in_memory(arguments: Arguments, result: Any) -> None:
    note(result, Named(Loaded("the Dataset as it was created"), table_of(result)))


def _made_from_frame(arguments: Arguments, result: Any) -> None:
    numbers = row_numbers(arguments["df"])
    source = "the DataFrame" if numbers is None else "the DataFrame, by its index"
    note(result, Named(Loaded(source, numbers=numbers), table_of(result)))


def _read_from_disk(arguments: Arguments, result: Any) -> None:
    path = os.fspath(arguments["dataset_path"])
    data_path = os.path.abspath(path) if os.path.exists(path) else None
    note(result, Named(Loaded("the saved dataset", data_path), table_of(result)))


def _built(arguments: Arguments, result: Any) -> None:
    """`load_dataset` may be asked for slices of several splits, as in "train[10%:]+test"."""
    builder, wanted = arguments["self"], arguments["split"]
    instruction = sys.modules["datasets.arrow_reader"].ReadInstruction
    lengths = {name: split.num_examples for name, split in builder.info.splits.items()}
    if not isinstance(wanted, instruction):
        wanted = instruction.from_spec(str(wanted))
    parts: list[tuple[Rows, int]] = []
    for piece in wanted.to_absolute(lengths):
        start = piece.from_ or 0
        end = lengths[piece.splitname] if piece.to is None else piece.to
        split = _loaded_split(builder, piece.splitname, lengths[piece.splitname])
        parts.append((Shifted(split, start), end - start))
    if sum(length for _, length in parts) == table_of(result).num_rows:
        note(result, Named(Joined(parts), table_of(result)))


def _loaded_split(builder: Any, split: str, rows: int) -> Loaded:
    source = f"the {split} split as it was loaded"
    paths = [os.fspath(path) for path in (builder.config.data_files or {}).get(split, [])]
    # An address is left out, since it may hold a token.
    are_local = bool(paths) and all(map(os.path.isabs, paths))
    if not are_local or builder.info.builder_name not in (
        "json",
        "csv",
        "text",
        "parquet",
        "arrow",
    ):
        return Loaded(source, os.path.abspath(builder.cache_dir))
    folders = {os.path.dirname(path) for path in paths}
    data_path = None
    if len(paths) == 1:
        data_path = paths[0]
    elif len(folders) == 1:
        data_path = folders.pop()
    if _selects_rows(builder.config) or paths[0].lower().endswith((".zip", ".tar")):
        return Loaded(source, data_path)
    return Loaded(source, data_path, measure_files(paths, _layout(builder), rows))


def _selects_rows(config: Any) -> bool:
    """Whether the loader's options make its rows other than the file's."""
    if any(
        getattr(config, option, None) is not None
        for option in ("filters", "skiprows", "comment", "field")
    ):
        return True
    drops_bad_rows = getattr(config, "on_bad_lines", "error") != "error"
    return drops_bad_rows or getattr(config, "sample_by", "line") != "line"


def _layout(builder: Any) -> Layout | None:
    config = builder.config
    if builder.info.builder_name == "csv":
        has_header = config.header == 0 or (
            config.header == "infer" and not (config.names or config.column_names)
        )
        return "header-and-lines" if has_header and config.skip_blank_lines else None
    layouts: dict[str, Layout] = {"json": "json-lines", "text": "every-line", "parquet": "parquet"}
    return layouts.get(builder.info.builder_name)


def _of_dataset(returned: Callable[[Arguments, Any], None], *names: str) -> list[Method]:
    return [Method("datasets.arrow_dataset", "Dataset", name, returned) for name in names]


# Splitting, shuffling, sorting, filtering, casting and interleaving all go through these, or keep the table.
METHODS = [
    Method("datasets.builder", "DatasetBuilder", "_as_dataset", _built),
    *_of_dataset(_made_in_memory, "from_dict", "from_polars"),
    *_of_dataset(_made_from_frame, "from_pandas"),
    *_of_dataset(_read_from_disk, "load_from_disk"),
    *_of_dataset(
        _same_table_rows, "_new_dataset_with_indices", "flatten", "remove_columns", "select_columns"
    ),
    *_of_dataset(_same_table_rows, "rename_column", "rename_columns"),
    *_of_dataset(_column_cast, "cast_column"),
    *_of_dataset(_sliced, "_select_contiguous"),
    *_of_dataset(_column_added, "add_column"),
    *_of_dataset(_row_added, "add_item"),
    *_of_dataset(_mapped, "map"),
    Method("datasets.arrow_dataset", None, "_concatenate_map_style_datasets", _concatenated),
    Method("datasets.combine", None, "_concatenate_map_style_datasets", _concatenated),
]
