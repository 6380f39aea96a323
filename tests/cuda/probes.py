"""Give each rule's kernel the operands on both sides of its bound:
``probes.py RESULTS LANE LANES``.

An assert ruins a CUDA context, and a new process costs an import of torch. So this process starts
no context. It forks a child that runs probes until one ruins it, and then forks the next. Each
probe adds a line to RESULTS with what the rule predicted and what the kernel did.
"""

import contextlib
import itertools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.cuda import calls
from tests.cuda.calls import N
from tests.cuda.judging import deterministic, judge

PROBABILITIES = [[0.5, value, 0.0] for value in (-0.001, 0.0, 1.0, 1.001, math.inf, math.nan)]
PROBABILITIES.append([0.0, 0.0, 0.0])


@dataclass
class Probe:
    op: str
    call_name: str  # its table in calls.py, and its place there
    call: Callable
    values: list
    cpu_agrees: bool  # then the operand is an ordinary one, which the host never refuses
    is_deterministic: bool = False

    def mode(self):
        return deterministic() if self.is_deterministic else contextlib.nullcontext()

    def predicted(self, device):
        with self.mode(), torch.device(device):
            return judge(self.call, torch.tensor(self.values), stop=True).on_cuda


def _at_the_bounds(walk):
    """Of probes with rising values, each pair of neighbours that the rule judges differently."""
    verdicts = [probe.predicted("cpu") for probe in walk]
    places = set()
    for place, (left, right) in enumerate(itertools.pairwise(verdicts)):
        if left != right:
            places.update((place, place + 1))
    return [walk[place] for place in sorted(places)]


def _op_of(call):
    (op,) = judge(call, torch.tensor([0]), stop=True).ops
    return op


def all_probes():
    probes = []
    indices = range(-N - 1, N + 2)
    for place, (op, call) in enumerate(calls.INDEXING):
        name = f"INDEXING[{place}]"
        probes += _at_the_bounds([Probe(op, name, call, [0, index, 1], True) for index in indices])
    for place, (op, call) in enumerate(calls.PROBABILITIES):
        probes += [
            Probe(op, f"PROBABILITIES[{place}]", call, values, True) for values in PROBABILITIES
        ]
    for place, (call, wraps) in enumerate(calls.DETERMINISTIC):
        op, name = _op_of(call), f"DETERMINISTIC[{place}]"
        probes += _at_the_bounds(
            [Probe(op, name, call, [index], not wraps, True) for index in indices]
        )
    for place, (op, call, values, _) in enumerate(calls.DISAGREEMENTS):
        probes.append(Probe(op, f"DISAGREEMENTS[{place}]", call, values, False))
    for place, (call, _) in enumerate(calls.EMPTY_TABLES):
        probes.append(Probe(_op_of(call), f"EMPTY_TABLES[{place}]", call, [0], False))
    return probes


def _launch(probe):
    """What the kernel did, and the error's first line."""
    try:
        with probe.mode(), torch.device("cuda"):
            probe.call(torch.tensor(probe.values))
        error = ""
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}".partition("\n")[0][:120]
    try:
        torch.cuda.synchronize()
    except RuntimeError as fatal:
        return "asserts" if "device-side assert" in str(fatal) else "faults", str(fatal).partition(
            "\n"
        )[0]
    return "refuses" if error else "passes", error


def _note(results, probe, predicted, did, error):
    line = {
        "op": probe.op,
        "call": probe.call_name,
        "values": probe.values,
        "cpu_agrees": probe.cpu_agrees,
    }
    with results.open("a") as file:
        print(json.dumps({**line, "predicted": predicted, "did": did, "error": error}), file=file)


def _run_until_ruined(probes, results):
    for probe in probes:
        predicted = probe.predicted("cuda")  # on the device, since some rules depend on the GPU
        did, error = _launch(probe)
        _note(results, probe, predicted, did, error)
        if did in ("asserts", "faults"):
            return


def main(results, lane, lanes):
    warnings.simplefilter("ignore")
    probes = all_probes()[lane::lanes]
    results.touch()
    while (done := len(results.read_text().splitlines())) < len(probes):
        if os.fork() == 0:
            try:
                _run_until_ruined(probes[done:], results)
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(1)
            os._exit(0)
        _, status = os.wait()
        if status:
            crashed = probes[len(results.read_text().splitlines())]
            _note(results, crashed, "unknown", "crashes", f"wait status {status}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
