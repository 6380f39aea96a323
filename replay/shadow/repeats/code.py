"""What a piece of code can reach, judging by the names in it."""

from __future__ import annotations

import dis
import functools
import sys
import types
from typing import NamedTuple

from ...frameworks.callsite import is_user_file
from ...frameworks.libraries import KERNEL_LIBRARIES, LIBRARIES, package_of

OURS = package_of(__name__)  # inside a job, replay is loaded under another name
# Their code keeps no state between layers, other than in the objects that it is given.
_STATELESS = (
    LIBRARIES
    | KERNEL_LIBRARIES
    | {OURS, "einops", "kernels", "huggingface_hub", "typing_extensions"}
)
# With these, code can tell equal layers apart, or reach what it does not name.
_REFLECTIVE_GLOBALS = {
    "id",
    "hash",
    "vars",
    "globals",
    "locals",
    "eval",
    "exec",
    "open",
    "__import__",
}
_REFLECTIVE_ATTRIBUTES = {
    "__dict__",
    "__getstate__",
    "__globals__",
    "data_ptr",
    "import_module",
    "deepcopy",
    "_getframe",
    "currentframe",
    "getmembers",
    "get_referrers",
}
_ONLY_LOAD = ("LOAD_", "KW_NAMES", "PRECALL", "EXTENDED_ARG", "NOP", "CACHE")


class CodeNames(NamedTuple):
    """The names that a function and its inner functions use."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: tuple[str, ...]  # and any text that `getattr` might be given
    uses_reflection: bool  # it uses a name by which it can reach more than the others say


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> CodeNames:
    instructions = list(dis.get_instructions(code))
    global_names = {step.argval for step in instructions if step.opname.endswith("_GLOBAL")}
    imports = {step.argval for step in instructions if step.opname == "IMPORT_NAME"}
    texts = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    attributes = texts.union(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            global_names.update(inner.globals)
            imports.update(inner.imports)
            attributes.update(inner.attributes)
    uses_reflection = bool(
        global_names & _REFLECTIVE_GLOBALS or attributes & _REFLECTIVE_ATTRIBUTES
    )
    return CodeNames(
        tuple(sorted(global_names)),
        tuple(sorted(imports)),
        tuple(sorted(attributes)),
        uses_reflection,
    )


@functools.lru_cache(maxsize=4096)
def is_stateless(module: str | None) -> bool:
    """Whether the code of the Python module with this name needs no look inside."""
    package = package_of(module)
    if package not in sys.stdlib_module_names or package not in sys.modules:
        return package in _STATELESS
    file = getattr(sys.modules[package], "__file__", None)  # the user's file may hide the module
    return not is_user_file(file or "<built-in>", package)


@functools.lru_cache(maxsize=256)
def only_loads_between(code: types.CodeType, start: int, end: int) -> bool:
    """Whether the value loaded at offset ``start`` goes only into the call at ``end``."""
    steps = list(dis.get_instructions(code))
    between = [step for step in steps if start < step.offset < end]
    if between and between[-1].opname.startswith("CALL"):  # a frame may point just behind its call
        following = next(step for step in steps if step.offset > between[-1].offset)
        if following.offset > end:
            between.pop()
    return start < end and all(step.opname.startswith(_ONLY_LOAD) for step in between)
