"""What the Python stack says of a call or an op, worked out once for each stack."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType, FrameType

from ..frameworks.callsite import caller_of_op, stack
from ..frameworks.cells import running_cell
from ..frameworks.trainers import trainer_frame
from ..store.filing.events import Generating, Operand
from .sources import Sources

_MAX_SITES = 4096


@dataclass
class CallSite:
    """One stack. A depth counts frames from its innermost one."""

    source: str | None  # the innermost line of the user's own code
    generating: Generating
    cell: str | None
    trainer_depth: int | None
    caller_depth: int  # of the frame that called the op, outside others' Python kernels
    in_module: bool
    codes: list[CodeType]  # kept so that their ids stay theirs
    is_new: bool = True  # its line is not on the disk yet
    # Under --no-sync, the op that last ran here: what it was like, its library's function and its operands.
    op_key: object = None
    library: str | None = None
    operands: list[Operand] = field(default_factory=list)


class CallSites:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._known: dict[tuple[int, ...], CallSite] = {}

    def of(self, frame: FrameType | None) -> CallSite:
        places: list[int] = []
        outer = frame
        while outer is not None:
            places += id(outer.f_code), outer.f_lasti
            outer = outer.f_back
        key = tuple(places)
        site = self._known.get(key)
        if site is None:
            if len(self._known) >= _MAX_SITES:
                self._known.clear()
            site = self._known[key] = self._examine(frame)
        return site

    def _examine(self, frame: FrameType | None) -> CallSite:
        frames = list(stack(frame))
        names = [outer.f_code.co_name for outer in frames]
        trainer = trainer_frame(frame)
        generating: Generating = "no"
        if "generate" in names:
            generating = "yes"
        elif any(
            name.startswith("generate_") for name in names
        ):  # in training, it may be making batches
            generating = "unless-training"
        return CallSite(
            source=self._sources.place_of(frame),
            generating=generating,
            cell=running_cell(),
            trainer_depth=None if trainer is None else frames.index(trainer),
            caller_depth=0 if frame is None else frames.index(caller_of_op(frame)),
            in_module="forward" in names or "_call_impl" in names,
            codes=[outer.f_code for outer in frames],
        )


def frame_at(frame: FrameType | None, depth: int) -> FrameType:
    for _ in range(depth):
        frame = frame and frame.f_back
    assert frame is not None
    return frame
