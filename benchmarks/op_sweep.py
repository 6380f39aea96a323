"""Put PyTorch's own databases of ops and modules through the replay, and compare it with the CPU's
kernels.

python -m benchmarks.op_sweep [--only REGEX] [--out FILE]

Up to 8 samples of each op go straight to the engine, in four ways:

  weights  Float tensors are unknown, as weights are, and the others are exact.
  exact    Every tensor is known, as a batch is.
  ranges   Every int64 tensor is unknown, within its true extremes.
  pushed   One cell of an index is raised to the least value that the CPU's kernel refuses.

Modules go through `replay.preflight`, with their float inputs as parameters. A grade in capitals is
a false statement, and makes the exit status 1.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import replay
from replay import torchapi
from replay.shadow.engine.dispatch import Engine
from replay.shadow.engine.guesses import Guesses
from replay.shadow.engine.ledger import OpLedger
from replay.shadow.engine.shapes import TensorMeta
from replay.shadow.engine.tape import Tape
from replay.shadow.engine.unknown import Unknown
from replay.shadow.outcomes import passes_under_all_guesses
from replay.shadow.run import JobPlace, ReplayPass, prepare_pass, shadow_pass
from replay.shadow.stops import stop_message
from replay.store.records import Gpu

# Results that no two runs share.
_RANDOM = re.compile(
    r"rand|dropout|normal|uniform|bernoulli|multinomial|cauchy|exponential|geometric|rrelu|lowrank"
    r"|fractional|attention"
)
_LEFTOVER_MEMORY = re.compile(r"empty|resize")
# These CPU kernels do not check an index, and would write outside their memory.
_UNCHECKED = re.compile(r"ctc|unsafe|segment|lu_|ldl_|searchsorted")
_FALSE_GRADES = ("FALSE-FAULT", "FALSE-RANGE", "FALSE-VALUE", "DIED")


class Graded(NamedTuple):
    way: str
    grade: str
    detail: str = ""


class Replayed(NamedTuple):
    run: ReplayPass
    engine: Engine
    result: Any


def _spread(samples: Iterable[Any], most: int) -> list[Any]:
    samples = list(samples)
    if len(samples) <= most:
        return samples
    return [samples[n * (len(samples) - 1) // (most - 1)] for n in range(most)]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy(tensor: Tensor) -> Tensor:
    """With its whole storage, which some samples read past their own cells."""
    if tensor.layout is not torch.strided:
        return tensor.detach().clone()
    storage = tensor.untyped_storage().clone()
    return torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _call(op: Any, sample: Any) -> Any:
    first, args, kwargs = sample
    return op.op(first, *args, **kwargs)


def _hidden(tensor: Tensor, way: str) -> Tensor:
    is_weight = way == "weights" and (tensor.is_floating_point() or tensor.is_complex())
    has_range = way == "ranges" and tensor.dtype is torch.int64
    if not (is_weight or has_range) or tensor.layout is not torch.strided:
        return _copy(tensor)
    hidden = Unknown(TensorMeta.of(tensor))
    if has_range and tensor.numel():
        hidden.contents.range = (int(tensor.min()), int(tensor.max()))
    return hidden


def _replay(op: Any, sample: Any, way: str) -> Replayed:
    """The first pass that gets past torch's checks of values."""
    replays: dict[ReplayPass, Replayed] = {}

    def run_once(guesses: Guesses) -> ReplayPass:
        arguments = tree_map_only(Tensor, lambda tensor: _hidden(tensor, way), sample)
        place = JobPlace(Gpu())
        running = prepare_pass(
            ReplayPass(OpLedger({}), guesses, Tape({})), place, zeroes_empty=False
        )
        running.engine.placement.put(_tensors(arguments), on_device=True)
        result = None
        with shadow_pass(running, place), running.engine, running.cuda_mode:
            result = _call(op, arguments)
        replays[running.run] = Replayed(running.run, running.engine, result)
        return running.run

    first = run_once(Guesses())
    if first.stop:
        first = passes_under_all_guesses(first, run_once)[0]
    return replays[first]


def _grade_valid(op: Any, sample: Any, real: Any, way: str) -> Graded:
    run, engine, result = _replay(op, sample, way)
    for fault in run.ledger.faults:
        return Graded(
            way, "guessed-fault" if fault.after_guess else "FALSE-FAULT", fault.describe()
        )
    if run.stop:
        return Graded(way, "stop", run.stop.gap.what)
    if run.guesses.unsized:
        return Graded(way, "undecided", "a size depends on the weights")
    for ours, true in zip(_tensors(result), _tensors(real)):
        is_comparable = not run.guesses and true.layout is torch.strided
        if is_comparable and (wrong := _difference(op, engine, ours, true)):
            return Graded(way, *wrong)
    if run.ledger.undecided:
        return Graded(way, "undecided", run.ledger.undecided[0].site.op)
    return Graded(way, "ran")


def _difference(op: Any, engine: Engine, ours: Tensor, true: Tensor) -> tuple[str, str] | None:
    if (ours.shape, ours.dtype) != (true.shape, true.dtype):
        return (
            "other-shape",
            f"{list(ours.shape)} {ours.dtype}, really {list(true.shape)} {true.dtype}",
        )
    if not true.numel() or true.is_complex() or _LEFTOVER_MEMORY.search(op.name):
        return None
    if engine.contents(ours) is None:
        if _RANDOM.search(op.name) or torch.allclose(
            ours.double(), true.double(), 1e-3, 1e-3, equal_nan=True
        ):
            return None
        return "FALSE-VALUE", f"{ours.flatten()[:4].tolist()}, really {true.flatten()[:4].tolist()}"
    # The first has no min(), and the second reads cells outside the range that it was given.
    if true.dtype is torch.uint64 or "partial_views" in op.full_name:
        return None
    known = engine.range_of(ours)
    low, high = true.min().item(), true.max().item()
    slack = 1e-4 if true.is_floating_point() else 0
    if known and not (
        known[0] - slack * (1 + abs(low)) <= low and high <= known[1] + slack * (1 + abs(high))
    ):
        return "FALSE-RANGE", f"{known}, really {low}..{high}"
    return None


def _run_for_real(op: Any, sample: Any) -> Any:
    """The op's result, or its error."""
    try:
        return _call(op, tree_map_only(Tensor, _copy, sample))
    except Exception as error:
        return error


def _grade_pushed(op: Any, sample: Any) -> Iterator[Graded]:
    leaves, spec = tree_flatten(sample)
    for number, leaf in enumerate(leaves):
        is_index = isinstance(leaf, Tensor) and leaf.dtype in (torch.int64, torch.int32)
        if not (is_index and leaf.layout is torch.strided and leaf.numel()):
            continue
        highest = int(leaf.max())
        for value in range(highest + 1, highest + (400 if "unpool" in op.name else 40)):
            bad = leaf.contiguous().clone()
            bad.view(-1)[-1] = value
            pushed = tree_unflatten([*leaves[:number], bad, *leaves[number + 1 :]], spec)
            if isinstance(refusal := _run_for_real(op, pushed), Exception):
                yield Graded(
                    "pushed",
                    _grade_refused(_replay(op, pushed, "weights").run, value),
                    stop_message(refusal),
                )
                break


def _grade_refused(run: ReplayPass, value: int) -> str:
    ledger = run.ledger
    if ledger.faults:
        return "found" if ledger.faults[0].value == value else "found-other"
    if run.stop:
        return "stop"
    if ledger.warnings:
        return "warned"
    if ledger.undecided or any(may_assert for _, may_assert in ledger.skipped):
        return "undecided"
    return "silent"


def _check_op(op: Any) -> Iterator[Graded]:
    for dtype, ways in ((torch.float32, ("weights", "exact")), (torch.int64, ("ranges",))):
        if dtype not in op.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        for given in _spread(op.sample_inputs("cpu", dtype), 8):
            sample = (given.input, given.args, given.kwargs)
            if isinstance(real := _run_for_real(op, sample), Exception):
                continue
            for way in ways:
                yield _grade_valid(op, sample, real, way)
            if (dtype is torch.float32 or "one_hot" in op.name) and not _UNCHECKED.search(op.name):
                yield from _grade_pushed(op, sample)


class Holder(torch.nn.Module):
    """Calls a module, with its float inputs as parameters and its other tensors from the batch."""

    def __init__(self, inner: torch.nn.Module, arguments: Any) -> None:
        super().__init__()
        leaves, self.spec = tree_flatten(arguments)
        self.inner = inner
        self.floats = torch.nn.ParameterDict()
        self.rest = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.batch = {"row": torch.zeros(1)}
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                holder = self.floats if leaf.is_floating_point() else self.batch
                holder[str(number)] = leaf.detach()

    def forward(self, batch: dict[str, Tensor]) -> Any:
        tensors = {**batch, **self.floats}
        leaves = [tensors.get(str(number), leaf) for number, leaf in enumerate(self.rest)]
        args, kwargs = tree_unflatten(leaves, self.spec)
        return self.inner(*args, **kwargs)


def _check_module(info: Any) -> Iterator[Graded]:
    for training in (True, False):
        torch.manual_seed(0)
        options = {
            "device": "cpu",
            "dtype": torch.float32,
            "requires_grad": False,
            "training": training,
        }
        samples = [
            sample for sample in info.module_inputs_func(info, **options) if sample.forward_input
        ]
        for sample in _spread(samples, 2):
            made, given = sample.constructor_input, sample.forward_input
            try:
                holder = Holder(
                    info.module_cls(*made.args, **made.kwargs), (given.args, given.kwargs)
                )
                holder.train(training)(holder.batch)
            except Exception:
                continue
            result = replay.preflight(
                holder, [holder.batch], step=lambda model, batch: model(batch)
            )
            why = "; ".join(gap.what for gap in result.not_checked)
            unsure = "stop" if re.search("stopped|rebuil|error", why) else "undecided"
            yield Graded(
                "module",
                {"clean": "ran", "will-assert": "FALSE-FAULT"}.get(result.verdict, unsure),
                why,
            )


_CHECKS: dict[str, tuple[Callable[[Any], Iterator[Graded]], Any]] = {
    **{op.full_name: (_check_op, op) for op in op_db},
    **{f"{module.name}()": (_check_module, module) for module in module_db},
}


def _check(name: str) -> list[Graded]:
    check, entry = _CHECKS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(check(entry))


def sweep(only: str = "") -> dict[str, list[Graded]]:
    """The grades of each op and module.

    They run in a child, which is started again if an op kills it.
    """
    torchapi.load_meta_kernels()
    grades: dict[str, list[Graded]] = {}
    todo = [name for name in _CHECKS if re.search(only, name)]
    while todo:
        with ProcessPoolExecutor(1, get_context("fork")) as child:
            try:
                while todo:
                    grades[todo[0]] = child.submit(_check, todo[0]).result()
                    del todo[0]
            except BrokenProcessPool:
                grades[todo.pop(0)] = [Graded("process", "DIED")]
    return grades


def _print_summary(grades: dict[str, list[Graded]]) -> None:
    samples: dict[str, Counter[str]] = defaultdict(Counter)
    names: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, graded in grades.items():
        for way, grade, _ in graded:
            samples[way][grade] += 1
            names[way][grade].add(name)
    for way, counts in samples.items():
        entries = set().union(*names[way].values())
        running = len(entries - names[way].get("stop", set()))
        print(
            f"{way}: {running} of {len(entries)} run to their end; {counts.total()} samples: "
            f"{dict(counts)}"
        )
        for grade in sorted(names[way].keys() - {"ran", "found"}):
            print(f"    {grade}:", *sorted(names[way][grade]))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", default="", help="a pattern for the names of ops and modules")
    parser.add_argument("--out", type=Path, help="write each sample's grade to this JSON file")
    options = parser.parse_args()
    grades = sweep(options.only)
    if options.out:
        options.out.write_text(json.dumps(grades, indent=1))
    _print_summary(grades)
    return int(any(grade in _FALSE_GRADES for graded in grades.values() for _, grade, _ in graded))


if __name__ == "__main__":
    sys.exit(main())
