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
    """Whether the code is the user's own: no library's, not Python's, ours or generated."""
    if package_of(module) in LIBRARIES | KERNEL_LIBRARIES or filename.startswith((_OURS, *_STDLIB)):
        return False
    if filename == "<string>":
        return module == "__main__"
    if filename.startswith("<"):
        return filename.startswith(("<ipython", "<stdin", "<cell"))
    if _is_installed_command(filename) or "torchinductor_" in filename:
        return False
    return not is_installed(filename, module)


def _is_installed_command(filename: str) -> bool:
    """Whether pip wrote this file for a package's command, such as `trl`.

    It only calls that package's `main()`.
    """
    folder, name = os.path.split(filename)
    return "." not in name and os.path.realpath(folder) in _COMMAND_FOLDERS


def short_path(filename: str, root: str) -> str:
    """Return a cell's name, or a path relative to the job's folder where it lies inside.

    Both read the same on any machine.
    """
    relative = filename.removeprefix(root + os.sep) if root else filename
    return cell_name(filename) or relative


def library_place(filename: str, line: int, root: str = "") -> str:
    """Return ``file:line``, with an installed file named from its package on."""
    return place(short_path(filename.rpartition("site-packages/")[2], root), line)


def library_source(frame: FrameType, line: int, root: str = "") -> str:
    return library_place(frame.f_code.co_filename, line, root)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_user_frame(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")


def is_replay_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def caller_of_op(frame: FrameType) -> FrameType:
    """Return the frame that called an op, beyond any kernel that others registered in Python."""
    for outer in stack(frame):
        code = outer.f_code
        is_variadic = code.co_flags & inspect.CO_VARARGS and code.co_argcount == 1
        may_be_kernel = is_variadic and code.co_varnames[0] != "self"
        if may_be_kernel and outer.f_back and torchapi.is_keyset(first_argument(outer)):
            frame = outer.f_back
    return frame


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's own code.

    Whatever started the script through runpy is only its launcher.
    """
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module == "runpy":
            return None
        if is_user_file(frame.f_code.co_filename, module):
            return frame
        frame = frame.f_back
    return None


def user_source(frame: FrameType | None, root: str) -> str | None:
    """Return ``file:line`` of the innermost frame of the user's own code."""
    frame = user_frame(frame)
    if frame is None:
        return None
    return place(short_path(frame.f_code.co_filename, root), frame.f_lineno)


def first_outside_torch(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame that is neither torch's nor ours."""
    while frame is not None:
        is_torchs = package_of(frame.f_globals.get("__name__")) == "torch"
        is_override = frame.f_code.co_name == "__torch_function__"
        if not (is_torchs or is_override or is_replay_frame(frame)):
            break
        frame = frame.f_back
    return frame


def nearest_source(frame: FrameType | None, root: str) -> str | None:
    """Return ``file:line`` of the innermost frame outside torch, the user's or a library's."""
    frame = first_outside_torch(frame)
    return None if frame is None else library_source(frame, frame.f_lineno, root)


def library_caller(frame: FrameType | None) -> str | None:
    """Return the library's function that made a call, as ``Class.method``.

    That is None where the user's own code made it.
    """
    frame = first_outside_torch(frame)
    if frame is None:
        return None
    code = frame.f_code
    if is_user_frame(frame):
        return None
    if code.co_varnames[:1] == ("self",):
        return f"{type(first_argument(frame)).__name__}.{code.co_name}"
    return code.co_name


def running_modules(frame: FrameType | None) -> Iterator[torch.nn.Module]:
    """Yield the running modules, innermost first, also where ``forward`` was called directly."""
    for outer in stack(frame):
        if outer.f_code.co_name in ("forward", "_call_impl"):
            module = first_argument(outer)
            if issubclass(type(module), torch.nn.Module):
                yield module


def could_be_one_hot(op: str, args: tuple[Any, ...]) -> bool:
    """Whether these are the arguments with which ``one_hot`` calls scatter."""
    if op != "scatter" or len(args) != 4:
        return False
    table, dim, index, value = args
    if isinstance(value, torch.Tensor) or value != 1:
        return False
    return table.dtype == torch.long and dim == -1 and index.shape[-1:] == (1,)


def calls_scatter(frame: FrameType) -> bool:
    """Whether the frame's code wrote out a scatter, as opposed to the one inside ``one_hot``."""
    if not {"scatter", "scatter_"} & set(frame.f_code.co_names):
        return False
    return "one_hot(" not in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
