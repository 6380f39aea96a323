"""A real Jupyter kernel, driven one cell at a time."""

import contextlib
import os
import re
import time
from dataclasses import dataclass

import nbformat
from jupyter_client.manager import start_new_kernel

from tests.support import (
    DEVICE_ENVIRONMENT,
    DEVICE_RUNNER,
    JOB_ENVIRONMENT,
    skip_without_its_device,
)

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Gives the kernel a `cuda` device, where the machine has none.
DEVICE = "".join(
    f"import runpy; simgpu = runpy.run_path({path!r}); simgpu['install']()"
    for path in DEVICE_RUNNER
)


@dataclass
class Cell:
    number: int
    outputs: list
    updates: list  # of outputs that were redrawn in place

    @property
    def name(self):
        return f"Cell In[{self.number}]"

    @property
    def error(self):
        return next(
            (f"{o.ename}: {o.evalue}" for o in self.outputs if o.output_type == "error"), None
        )

    @property
    def text(self):
        """All but tracebacks, on one line."""
        parts = [o.get("text") or o.get("data", {}).get("text/plain", "") for o in self.outputs]
        return " ".join(_COLOUR.sub("", " ".join(parts)).split())

    @property
    def html(self):
        return "".join(output.get("data", {}).get("text/html", "") for output in self.outputs)


class Kernel:
    def __init__(self, client):
        self._client = client

    def run(self, code, fails=False, typed=(), counted=True):
        """``typed`` answers the cell's prompts."""
        outputs, updates, answers = [], [], iter(typed)

        def collect(message):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"])
            elif message["msg_type"] in ("stream", "display_data", "execute_result", "error"):
                outputs.append(nbformat.v4.output_from_msg(message))

        reply = self._client.execute_interactive(
            code,
            store_history=counted,
            stop_on_error=False,
            timeout=400,
            output_hook=collect,
            stdin_hook=lambda prompt: self._client.input(next(answers)),
        )
        cell = Cell(reply["content"]["execution_count"], outputs, updates)
        assert bool(cell.error) == fails, cell.error or cell.text
        assert not re.search("capture stopped|Error in callback|could not look at", cell.text), (
            cell.outputs
        )
        return cell

    def die_in(self, code):
        """Run a cell that kills the kernel."""
        self._client.execute(code)
        deadline = time.monotonic() + 400
        while self._client.is_alive():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def value(self, expression):
        """What an expression that gives plain values evaluates to."""
        return eval(self.run(expression).outputs[-1].data["text/plain"])


@contextlib.contextmanager
def kernel_in(folder, on_device=False):
    if on_device:
        skip_without_its_device(DEVICE_RUNNER)
    environment = {**os.environ, **JOB_ENVIRONMENT, **(DEVICE_ENVIRONMENT if on_device else {})}
    manager, client = start_new_kernel(cwd=str(folder), env=environment, startup_timeout=300)
    try:
        kernel = Kernel(client)
        if on_device:
            kernel.run(DEVICE, counted=False)
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
