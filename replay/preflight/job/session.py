"""Start a preflight in a process of the job, as soon as that has imported torch."""

from __future__ import annotations

import torch

from ... import torchapi
from ...record import session as recording
from ...store.settings import Settings
from .files import watch_files
from .first_steps import FirstSteps


def start_from_environment() -> None:
    files = watch_files()
    if files is None:
        if (
            not Settings.from_environment().preflight
        ):  # a launcher's saved environment is from an earlier one
            recording.start_from_environment()
        return
    if not torchapi.CAN_TAP:
        files.scratch.halt(
            f"the job's torch is {torch.__version__}", "run it with torch 2.4 or newer"
        )
    files.watch_writer(torch.serialization, "save", "f")
    torch.save = torch.serialization.save
    FirstSteps(Settings.from_environment(), files).start()
