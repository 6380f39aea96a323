"""Read from the Python stack who called an op: which line of the user's code, and which module."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .. import torchapi
from ..home import PACKAGE_FOLDER
from .cells import cell_name, place
from .libraries import KERNEL_LIBRARIES, LIBRARIES, is_installed, package_of

_OURS = PACKAGE_FOLDER + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep
_COMMAND_FOLDERS = {
    os.path.realpath(sysconfig.get_path("scripts", scheme))
    for scheme in (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
}


@functools.lru_cache(maxsize=8192)
def is_user_file(filename: str, module: str) -> bool:
    if package_of(module) in LIBRARIES | KERNEL_LIBRARIES or filename.startswith((_OURS, *_STDLIB)):
        return False
    if filename.startswith("<"):
        return filename.startswith(("<ipython", "<stdin", "<cell")) or (
            filename == "<string>" and module == "__main__"
        )
    if _is_installed_command(filename):
        return False
    return not (is_installed(filename, module) or "torchinductor_" in filename)


def _is_installed_command(filename: str) -> bool:
    """Whether pip wrote this file for a package's command, such as `trl`. It only calls that package's `main()`."""
    folder, name = os.path.split(filename)
    return "." not in name and os.path.realpath(folder) in _COMMAND_FOLDERS


def short_path(filename: str, root: str) -> str:
    """A cell's name, or a path relative to the job's folder where it lies inside. Both read the same anywhere."""
    return cell_name(filename) or (filename.removeprefix(root + os.sep) if root else filename)


def library_place(filename: str, line: int, root: str = "") -> str:
    """``file:line``, with an installed file named from its package on."""
    return place(short_path(filename.rpartition("site-packages/")[2], root), line)


def library_source(frame: FrameType, line: int, root: str = "") -> str:
    return library_place(frame.f_code.co_filename, line, root)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_replay_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def caller_of_op(frame: FrameType) -> FrameType:
    """Skip kernels that others registered in Python: their frames belong to the op, not to its caller."""
    for outer in stack(frame):
        variadic = outer.f_code.co_flags & inspect.CO_VARARGS and outer.f_code.co_argcount == 1
        if (
            variadic
            and outer.f_back
            and outer.f_code.co_varnames[0] != "self"
            and _takes_keyset(outer)
        ):
            frame = outer.f_back
    return frame


def _takes_keyset(frame: FrameType) -> bool:
    return torchapi.is_keyset(first_argument(frame))


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's own code. Whatever started the script through runpy is only its launcher."""
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module == "runpy":
            return None
        if is_user_file(frame.f_code.co_filename, module):
            return frame
        frame = frame.f_back
    return None


def user_source(frame: FrameType | None, root: str) -> str | None:
    frame = user_frame(frame)
    return (
        None if frame is None else place(short_path(frame.f_code.co_filename, root), frame.f_lineno)
    )


def first_outside_torch(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        is_torchs = package_of(frame.f_globals.get("__name__")) == "torch"
        if not (
            is_torchs or is_replay_frame(frame) or frame.f_code.co_name == "__torch_function__"
        ):
            break
        frame = frame.f_back
    return frame


def nearest_source(frame: FrameType | None, root: str) -> str | None:
    """``file:line`` of the innermost frame that is not torch's, be it the user's or a library's."""
    frame = first_outside_torch(frame)
    return None if frame is None else library_source(frame, frame.f_lineno, root)


def library_caller(frame: FrameType | None) -> str | None:
    """The library's function that made a call, as ``Class.method``. None where the user's own code made it."""
    frame = first_outside_torch(frame)
    if frame is None or is_user_file(
        frame.f_code.co_filename, frame.f_globals.get("__name__") or ""
    ):
        return None
    if frame.f_code.co_varnames[:1] == ("self",):
        return f"{type(first_argument(frame)).__name__}.{frame.f_code.co_name}"
    return frame.f_code.co_name


def running_modules(frame: FrameType | None) -> Iterator[torch.nn.Module]:
    """Innermost first. A ``forward`` that was called directly counts too."""
    for outer in stack(frame):
        if outer.f_code.co_name in ("forward", "_call_impl"):
            module = first_argument(outer)
            if issubclass(type(module), torch.nn.Module):
                yield module


def could_be_one_hot(op: str, args: tuple[Any, ...]) -> bool:
    if op != "scatter" or len(args) != 4 or isinstance(args[3], torch.Tensor):
        return False
    return bool(
        args[0].dtype == torch.long
        and args[1] == -1
        and args[2].shape[-1:] == (1,)
        and args[3] == 1
    )


def calls_scatter(frame: FrameType) -> bool:
    """Tells a scatter that the code wrote out from the one inside ``one_hot``."""
    if not {"scatter", "scatter_"} & set(frame.f_code.co_names):
        return False
    return "one_hot(" not in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
