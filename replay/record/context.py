"""Describe the job's process: its rank, its libraries and its GPU."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import socket
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .. import torchapi
from ..frameworks.launchers import JOB_VARIABLES, RANK_VARIABLES, RESTART_VARIABLES, SIZE_VARIABLES
from ..frameworks.libraries import LIBRARIES
from ..store.records import Gpu, RankRecord


def _from_environment(names: tuple[str, ...], default: int) -> int:
    return next(
        (int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default
    )


def group_rank() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def rank_and_size() -> tuple[int, int]:
    return group_rank() or (
        _from_environment(RANK_VARIABLES, 0),
        _from_environment(SIZE_VARIABLES, 1) or 1,
    )


def describe_process(rank: int, world_size: int, guard: bool) -> RankRecord:
    job = repr([os.environ.get(name) for name in JOB_VARIABLES]).encode()
    return RankRecord(
        rank=rank,
        world_size=world_size,
        restart=_from_environment(RESTART_VARIABLES, 0),
        job=f"{zlib.crc32(job):08x}",
        host=socket.gethostname(),
        python=sys.version.split()[0],
        guard=guard,
        tap=torchapi.CAN_TAP,
        audits=torchapi.CAN_TAP,
    )


def library_versions() -> dict[str, str]:
    loaded = (sys.modules[name] for name in sorted(LIBRARIES) if name in sys.modules)
    return {module.__name__: str(getattr(module, "__version__", "")) for module in loaded}


def describe_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    uuid, driver = getattr(properties, "uuid", None), None
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        driver = file.read().strip()
    return Gpu(
        index, properties.name, uuid and f"GPU-{uuid}", driver, (properties.major, properties.minor)
    )


@functools.cache
def has_gpu() -> bool:
    return (
        torch.cuda.device_count() > 0
    )  # unlike is_available(), this leaves the process free to fork


def current_device() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter.name for parameter in parameters.values() if parameter.kind in positional]
