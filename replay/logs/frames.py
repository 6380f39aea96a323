"""A frame of a traceback: whose code it is, and whether its line can have asserted.

A log has only the text of the line to go by, so ops and tables are known by their usual names.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..cuda import usual_causes as usual
from ..cuda.failures import blames_library
from ..cuda.kernels import KERNELS
from ..cuda.usual_causes import UsualCause

# Libraries that run a model without being part of it.
_PLUMBING = re.compile(
    r"(?:torch|functorch|triton|accelerate|deepspeed|peft|fairscale|apex|bitsandbytes"
    r"|(?:pytorch_)?lightning(?:_fabric|_utilities)?|numpy|ray|hydra|click|typer|fire|absl"
    r"|wandb|tqdm|IPython|ipykernel|_?pytest|pluggy|replay)/"
    r"|transformers/(?:trainer|utils/)|typing_extensions"
)
# The same in a source checkout, where a folder of the user's could have the library's name.
_CHECKOUT = re.compile(
    r"(?:^|/)(?:deepspeed/runtime/|replay/record/|torch/"
    r"(?:nn|cuda|autograd|amp|optim|utils|distributed|distributions|functional|_[a-z_]+)(?:/|\.py))"
)
_INSTALLED = re.compile(r".*(?:site|dist)-packages/")
_STANDARD = re.compile(
    r"/lib(?:64)?/python\d|^\w:/.*/[Ll]ib/(?:\w+/){0,2}\w+\.py$|/bin/[\w-]+$|\.exe/"
)
_GENERATED = re.compile(r"^<(?!ipython|stdin|cell|command)|torchinductor_")
_NOTEBOOK_CELL = re.compile(r"^(?:Cell|Input) In|ipython-input|ipykernel_\d|^<command-\d")

_TABLE_NAMES = {
    usual.TOKEN: "embed_tokens|embed_in|wte|(?:word|tok|token|tokens)_emb(?:ed|edding|eddings)?"
    "|get_input_embeddings",
    usual.LENGTH: "embed_positions|wpe|(?:pos|position|positional)_emb(?:ed|edding|eddings)?",
    usual.TOKEN_TYPE: "(?:token_type|segment)_emb(?:ed|edding|eddings)?",
}

_ASSERTING_OPS = frozenset(op for kernel in KERNELS for op in kernel.ops)
_OTHER_NAMES = {
    "cross_entropy": "nll_loss",
    "cross_entropy_loss": "nll_loss",
    "nll_loss_nd": "nll_loss",
    "nll_loss2d": "nll_loss",
    "embedding_renorm": "embedding",
    "take_along_dim": "gather",
    "max_unpool1d": "max_unpool2d",
    "sparse_csr_tensor": "sparse_compressed_tensor",
    "grouped_mm": "_grouped_mm",
    "scaled_grouped_mm": "_scaled_grouped_mm",
}
_CALL = re.compile(r"(?<!\w)(\w+?)_?(?:\.default)?\(")
_SUBSCRIPT = re.compile(r"[\w)\]]\[([^\[\]]*)(?:\](\s*[-+*/|&]?=(?!=))?|\[)")
_OPEN_SUBSCRIPT = re.compile(r"[\w)\]]\[$")
# Numbers, slices and strings select a view or a dict's entry, which runs no kernel.
_CONSTANT_INDEX = re.compile(r"-?\d+|None|\.\.\.|[^:]*:.*|f?['\"].*|")
_WAITS_FOR_DEVICE = re.compile(
    r"\.(?:item|cpu|cuda|to|tolist|numpy|synchronize|nonzero)\(|^(?:el)?if |^while |^print\("
)
_FORWARDING = re.compile(r"^raise\b|\*args, \*\*\(?kwargs")
_COMPILED_KERNEL = re.compile(r"triton_[a-z]{3}_fused_\w+")
_LOADS_DATA = re.compile(r"data[/\\]_utils[/\\]fetch\.py")
_CALLS_A_MODULE = re.compile(
    r"(?<![\w.])(?:self\.)?(?:model|net|criterion|loss_fn|loss_fct|loss_func)\("
)


@dataclass
class Frame:
    """One entry of a traceback, with as much of it as the log shows."""

    file: str  # empty if the frame's header was lost
    line: int | None
    function: str
    source: str = ""
    marked: str = ""  # the part of the source that Python 3.11+ underlines

    @property
    def code(self) -> str:
        return self.marked or self.source

    @property
    def is_cell(self) -> bool:
        return _NOTEBOOK_CELL.search(self.file) is not None

    @property
    def is_installed(self) -> bool:
        return _INSTALLED.match(self._path) is not None

    @property
    def is_plumbing(self) -> bool:
        """Whether the code is torch's, Python's or a trainer's, not the user's or the model's."""
        if installed := _INSTALLED.match(self._path):
            return _PLUMBING.match(self._path, installed.end()) is not None
        return any(pattern.search(self._path) for pattern in (_CHECKOUT, _STANDARD, _GENERATED))

    @property
    def is_script(self) -> bool:
        """Whether this is the top level of a file of the user's."""
        is_top_level = self.function == "<module>" and self.file.endswith(".py")
        return is_top_level and not self.is_installed and not self.is_plumbing

    @property
    def _path(self) -> str:
        return re.sub(r"\\+", "/", self.file)


class Table(NamedTuple):
    """An embedding table, by the name that a line of source calls it."""

    name: str
    cause: UsualCause  # of an index outside it


def tables_in(frame: Frame) -> list[Table]:
    """Return the tables that a frame's line calls, by their usual names."""
    return [
        Table(call[1], cause)
        for cause, names in _TABLE_NAMES.items()
        if (call := re.search(rf"(?<!\w)({names})\(", frame.code))
    ]


def raising_frame(frames: Sequence[Frame]) -> Frame:
    """Return the innermost frame that does something, past wrappers that only pass a call on."""
    compiled = [frame for frame in frames if _COMPILED_KERNEL.search(frame.source)]
    return (compiled or _working(frames) or frames)[-1]


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Return the frames of the user's and the model's code, outermost first."""
    own = [frame for frame in frames if not frame.is_plumbing]
    working = _working(own)
    while working and own[-1] is not working[-1]:
        own.pop()
    return own


def asserting_ops_in(frame: Frame) -> set[str]:
    """Return the ops on a frame's line that are able to assert."""
    if compiled := _COMPILED_KERNEL.search(frame.source):
        return {op for op in _ASSERTING_OPS if f"_{op}_" in compiled.group()}
    names = _CALL.findall(frame.code) if frame.code else [frame.function]
    ops = {_OTHER_NAMES.get(name, name) for name in names} & (_ASSERTING_OPS - {"index"})
    if tables_in(frame):
        ops.add("embedding")
    return ops | _subscript_ops(frame)


def is_misleading(
    frame: Frame, message: str, ops: Sequence[str], *, in_backward: bool, blocking: bool
) -> bool | None:
    """Return whether the frame is innocent, given the ops that could have asserted.

    None if the log cannot tell.
    """
    if blames_library(message):
        return True
    if in_backward and "backward" in frame.source + frame.function:
        return False
    suspects = asserting_ops_in(frame)
    if suspects & set(ops):
        return False
    if not ops and suspects and blocking:
        return False
    if not ops and (suspects or blocking):
        return None
    if not suspects and (not frame.source or _CALLS_A_MODULE.search(frame.code)):
        return None  # the traceback was cut above the op
    return True


def could_assert(frames: Sequence[Frame], ops: Sequence[str]) -> bool:
    """Return whether a CPU's exception in one of these ops could be an assert on a GPU."""
    if any(_LOADS_DATA.search(frame.file) for frame in frames):
        return False  # a dataset runs on the CPU in any case
    code = frames[-1].code if frames else ""
    if "index" in ops and _SUBSCRIPT.search(code):
        return bool(_computed_subscripts(code)) or "index_" in code
    return True


def _working(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not _FORWARDING.search(frame.source)]


def _subscript_ops(frame: Frame) -> set[str]:
    if _OPEN_SUBSCRIPT.search(frame.code):
        return {"index", "index_put"}  # the index is on the next line
    if frame.marked and not frame.marked.endswith("]"):
        return set()
    if not frame.marked and _WAITS_FOR_DEVICE.search(frame.source):
        return set()
    is_target = bool(frame.marked) and f"{frame.marked} = " in frame.source
    return {
        "index_put" if subscript[2] or is_target else "index"
        for subscript in _computed_subscripts(frame.code)
    }


def _computed_subscripts(code: str) -> list[re.Match[str]]:
    subscripts = _SUBSCRIPT.finditer(code)
    return [found for found in subscripts if not all(map(_is_constant, found[1].split(",")))]


def _is_constant(index: str) -> bool:
    return _CONSTANT_INDEX.fullmatch(index.strip()) is not None
