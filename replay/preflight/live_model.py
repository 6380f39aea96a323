"""The way from a model in this process to its record, for `replay.preflight` and `crash.check`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from ..errors import ReplayError
from ..frameworks.peek import has_base
from ..frameworks.wrappers import named_modules
from ..record.hostcopy import read_all
from ..record.model.fingerprint import ModelDescription, describe
from ..shadow.model.rebuild import parameters_on_meta
from ..store.writer import write_record


def store_model(
    model: Module, path: Path, classes: set[type], steps: Sequence[Callable[..., Any]] = ()
) -> ModelDescription:
    """Write a model's record, as it would be on the GPU. ``classes`` are those of its inputs."""
    with _with_real_buffers(model):
        description = describe(named_modules(model), classes, os.getcwd(), list(steps))
        try:
            description.complete(read_all(description.tensors))
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise ReplayError(
                f"the model cannot be read ({cause}). Build it anew on the CPU, and pass that."
            ) from None
    for row in description.record.tensors:
        row.on_host = False  # the job will have moved it
    write_record(str(path), description.record.to_json(), description.blobs)
    return description


@contextlib.contextmanager
def _with_real_buffers(model: Module) -> Iterator[None]:
    """Lend a transformers model on the meta device the index buffers that its config gives."""
    with contextlib.ExitStack() as restore:
        for holder in model.modules():
            lost = [
                name
                for name, buffer in holder.named_buffers()
                if buffer.is_meta and not buffer.is_floating_point()
            ]
            if lost and has_base(holder, "PreTrainedModel"):
                # If this fails they stay unknown, and the report says what that costs.
                with contextlib.suppress(Exception):
                    _lend_buffers(holder, lost, restore)
        yield


def _lend_buffers(model: Module, names: list[str], restore: contextlib.ExitStack) -> None:
    with parameters_on_meta(), torch.device("cpu"):
        fresh = type(model)(model.config)
    for name in names:
        owner, _, key = name.rpartition(".")
        buffers = model.get_submodule(owner)._buffers
        values = fresh.get_buffer(name)
        if values.shape == model.get_buffer(name).shape:
            restore.callback(buffers.__setitem__, key, buffers[key])
            buffers[key] = values
