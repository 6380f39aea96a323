"""Compare replay's verdicts with real-weight CPU runs, over every transformers architecture that
can be shrunk.

python -m benchmarks.sweep [MODEL_TYPE...]
"""

from __future__ import annotations

import contextlib
import io
import re
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import replay
from replay.shadow.client import ReplayClient
from replay.store.capture import open_capture
from tests.reports import Investigation

from . import tiny_models

_KERNEL_COMPLAINT = re.compile(
    r"out of (range|bounds|DATA bounds)|between 0 and 1|ones in mask|Class values"
)
_HOST_OPS = (
    "select",
    "slice",
    "narrow",
    "size",
    "transpose",
)  # these raise on the host under CUDA too


class Oracle(TorchDispatchMode):
    """Notes which real CPU kernel refused its data. It shares no code with replay's rules."""

    refused: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return op(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            name = op.overloadpacket.__name__
            if (
                _KERNEL_COMPLAINT.search(str(error))
                and name not in _HOST_OPS
                and "Dimension" not in str(error)
            ):
                self.refused = re.sub(r"(2d)?_forward$|_$", "", name)
            raise


@dataclass
class Tally:
    real: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    repeated_layers: int = 0
    left_out: str | None = None  # why


def real_run(model: torch.nn.Module, batch: dict[str, torch.Tensor], folder: Path) -> str:
    """The op that would assert, "fine" or "raises". The same pass is captured, and its exception is
    not kept.
    """
    oracle, result = Oracle(), "fine"
    with contextlib.redirect_stderr(io.StringIO()), replay.capture(folder, keep=True):
        try:
            with oracle:
                model(**{name: tensor.clone() for name, tensor in batch.items()})
        except Exception as error:
            result = oracle.refused or ("one_hot" if "Class values" in str(error) else "raises")
    for ending in folder.glob("*/*/end.safetensors"):
        ending.unlink()
    return result


def sweep_one(model_type: str, client: ReplayClient) -> Tally:
    try:
        task, model = tiny_models.build(model_type)
    except tiny_models.TooLarge:
        return Tally(left_out="stay too large")
    except Exception:
        return Tally(left_out="do not build when shrunk")
    tally = Tally()
    for name, batch in tiny_models.batches(task, model.config):
        with tempfile.TemporaryDirectory() as scratch:
            real = real_run(model, batch, Path(scratch))
            if name == "clean" and real != "fine":
                return Tally(left_out="cannot run the clean batch")
            investigation = Investigation(open_capture([Path(scratch)]), client=client)
            report = investigation.report()
        tally.repeated_layers += sum(
            o.repeated_layers for v in investigation.verdicts for o in v.outcomes
        )
        faulty = real not in ("fine", "raises")
        tally.real["fault" if faulty else real] += 1
        if report["verdict"] == "inconclusive":
            if (
                real != "raises"
            ):  # a replay that stops at the model's own error claims nothing, and rightly
                tally.undecided.append(f"{name}: {report['summary']}")
        elif report["fault"]["op"] != (real if faulty else None):
            tally.wrong.append(
                f"{name}: the real run says {real}, replay says {report['verdict']} "
                f"{report['fault']['op']}"
            )
    return tally


def sweep(model_types: list[str]) -> dict[str, Tally]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    client, tallies = ReplayClient(), {}
    with contextlib.closing(client), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for model_type in model_types:
            tallies[model_type] = tally = sweep_one(model_type, client)
            for problem in (*(f"WRONG {text}" for text in tally.wrong), *tally.undecided[:1]):
                print(f"{model_type}: {problem}", flush=True)
    return tallies


def main() -> int:
    torch.set_num_threads(1)
    wanted = sys.argv[1:] or list(tiny_models.architectures())
    swept = sweep(wanted)
    tallies = {name: tally for name, tally in swept.items() if not tally.left_out}
    real = sum((tally.real for tally in tallies.values()), Counter())
    wrong = sum(len(tally.wrong) for tally in tallies.values())
    decided = sum(not tally.undecided for tally in tallies.values())
    print(
        f"transformers {transformers.__version__}: "
        f"{len(tallies)} of {len(wanted)} architectures could be shrunk"
    )
    for why, count in Counter(
        tally.left_out for tally in swept.values() if tally.left_out
    ).most_common():
        print(f"  {count} {why}")
    print(
        f"{sum(tally.repeated_layers > 0 for tally in tallies.values())} architectures had a "
        "repeated layer skipped"
    )
    print(
        f"{real.total()} batches: {real['fault']} faulty, {real['fine']} harmless, "
        f"{real['raises']} ordinary exceptions"
    )
    print(
        f"{wrong} wrong verdicts; {decided} architectures fully decided "
        f"({decided / len(tallies):.1%})"
    )
    return int(bool(wrong) or decided < 0.95 * len(tallies))


if __name__ == "__main__":
    sys.exit(main())
