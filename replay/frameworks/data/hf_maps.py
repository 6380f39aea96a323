"""Whether row n of a `Dataset.map` result was made from row n of its input.

A batched function may return any rows. It cannot be watched: it may run in other processes, or not
at all when its result is cached, and wrapping it would change the fingerprint. Equal counts are not
enough, since packing long documents gives as many rows in another order.

So its source is read for anything that can move data between rows, such as `sorted`, `chain` or the
slice `[at : at + size]`. If there is any, the rows still count as kept where some column of the
input is found unchanged in the result.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from ...results.sample import WhyUnknown
from ..peek import attributes, method, syntax_of
from .hf_rows import indices_of, length_of, table_of

_REGROUPING = {
    "sort", "sorted", "argsort", "sort_by", "sort_values", "sort_indices", "lexsort",
    "groupby", "group_by", "shuffle", "permutation", "randperm", "sample", "choices",
    "reverse", "reversed", "flip", "roll", "take", "chain", "from_iterable", "concatenate",
    "cat", "hstack", "reshape", "array_split", "batched", "from_arrays",
}  # fmt: skip
_ROW_BY_ROW_LIBRARIES = (
    "datasets.arrow_dataset",
    "datasets.table",
    "transformers.",
    "tokenizers.",
    "tiktoken.",
)
_HELPER_DEPTH = 2
_PROBED_ROWS = 32


def why_rows_are_lost(before: Any, after: Any, arguments: Mapping[str, Any]) -> WhyUnknown | None:
    """Return None where the map, which was given ``arguments``, kept each row in its place."""
    if length_of(before) != length_of(after):
        return "packed"
    is_batched = arguments.get("batched") and arguments.get("batch_size") != 1
    doubt: WhyUnknown
    if _may_be_stale(after, arguments):
        doubt = "cached"
    elif is_batched and _may_regroup(arguments.get("function"), _HELPER_DEPTH):
        doubt = "regrouped"
    else:
        return None
    return None if _a_column_stayed(before, after) else doubt


def _may_be_stale(after: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the user named the cache file, which is then loaded whatever it was made from."""
    if arguments.get("new_fingerprint") is not None and arguments.get("function") is not None:
        return True
    if arguments.get("cache_file_name") is None:
        return False
    metadata = json.loads((table_of(after).schema.metadata or {}).get(b"huggingface", b"{}"))
    return not metadata.get("fingerprint", "").startswith(attributes(after)["_fingerprint"])


def _a_column_stayed(before: Any, after: Any) -> bool:
    """Whether some column tells the probed rows apart, and has each of them in its place."""
    rows = length_of(after)
    probed = range(0, rows, max(1, rows // _PROBED_ROWS))
    indices = indices_of(before)
    old_rows = probed if indices is None else [indices[row].as_py() for row in probed]
    old = table_of(before)
    new = table_of(after)
    for title in set(old.column_names) & set(new.column_names):
        if "binary" in str(old.schema.field(title).type):
            continue
        was = [old[title][row].as_py() for row in old_rows]
        are_distinct = len(set(map(repr, was))) * 2 > len(was)
        if are_distinct and was == [new[title][row].as_py() for row in probed]:
            return True
    return False


def _may_regroup(function: Any, depth: int) -> bool:
    """Whether the function, or a helper that it calls, has code that can move data between rows."""
    if function is None:
        return False
    if type(function) is functools.partial:
        return _may_regroup(function.func, depth)
    if type(function) is types.MethodType:
        return _may_regroup(function.__func__, depth)
    if type(function) is not types.FunctionType:
        call = method(type(function), "__call__")
        return call is None or _may_regroup(call[1], depth)
    if str(function.__globals__.get("__name__")).startswith(_ROW_BY_ROW_LIBRARIES):
        return False
    nodes = [node for tree in syntax_of(function) for node in ast.walk(tree)]
    if not nodes or any(map(_regroups, nodes)):
        return True
    helpers = _helpers(function, nodes)
    return depth > 0 and any(_may_regroup(helper, depth - 1) for helper in helpers)


def _regroups(node: ast.AST) -> bool:
    if isinstance(node, ast.Slice):
        return node.step is not None or _is_window(node)
    if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        return len(node.generators) > 1  # flattens
    if not isinstance(node, ast.Call):
        return False
    called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
    is_stepped = called in ("range", "arange") and len(node.args) == 3
    joins_lists = called == "sum" and len(node.args) == 2
    return called in _REGROUPING or is_stepped or joins_lists


def _is_window(node: ast.Slice) -> bool:
    """Whether it cuts a stream into blocks, as ``[size:]`` and ``[at : at + size]`` do.

    ``[:size]`` and ``[-size:]`` only truncate.
    """
    return node.lower is not None and not isinstance(node.lower, (ast.Constant, ast.UnaryOp))


def _helpers(function: types.FunctionType, nodes: list[ast.AST]) -> Iterator[types.FunctionType]:
    """Yield the plain functions that ``function`` names, and the methods of its own class."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            scope[name] = cell.cell_contents
    own_class = scope.get(function.__qualname__.partition(".")[0])
    for node in nodes:
        found = None
        if isinstance(node, ast.Name):
            found = scope.get(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = own_class if node.value.id == "self" else scope.get(node.value.id)
            is_own_module = type(owner) is types.ModuleType and not _is_installed(owner)
            if is_own_module or (node.value.id == "self" and issubclass(type(owner), type)):
                found = vars(owner).get(node.attr)
        if type(found) is types.FunctionType and found is not function:
            yield found


def _is_installed(module: types.ModuleType) -> bool:
    """Whether it is a library. Those such as `re` and `json` sort for reasons of their own."""
    if module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return True
    return "-packages" in str(vars(module).get("__file__"))
