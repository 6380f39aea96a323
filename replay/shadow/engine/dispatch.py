"""The engine: a dispatch mode that runs a forward pass op by op, without its weights.

A capture holds no weights, and a large model would not fit here if it did. But most indices come
from the batch and from sizes. So a tensor is one of two kinds. An *exact* one is a real CPU tensor
with the job's values. An `Unknown` has a shape, and perhaps a range. An op on exact tensors runs
for real. Any other gives `Unknown`s, with shapes from its meta kernel or else from stand_ins.py,
and ranges from ranges.py:

    positions = ids.cumsum(-1) + 2     # exact, since the batch is
    hidden = table(positions)          # judged on its true indices; the result is unknown
    expert = gate(hidden).argmax(-1)   # unknown, but within 0..7
    scales[expert]                     # passes if there are 8 scales, and is undecided if fewer

Before an op runs, the `OpLedger` judges its operands by CUDA's rule. An exact one passes or is the
fault. An unknown one passes if its range fits, and is undecided otherwise. Where Python reads an
unknown value, `Guesses` answers, and the pass is run again with other answers.

What is known belongs to a storage, and not to a tensor. Once unknown values are written into a real
tensor, each of its views counts as unknown too.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ...cuda.rules import OpRule, rules_by_op
from ..errors import Unreplayable, passes_to_torch
from ..protocol import KernelArgument
from ..trees import leaves_in, map_leaves, tensors_in
from .arithmetic import dtype_range, fit, implications_of, union
from .guesses import Guesses
from .ledger import OpLedger
from .op_facts import HOST_TESTS, OpCall, calls_asserting_ops, facts_of, is_mask
from .placement import Placement
from .ranges import RANGES, RangeCall
from .shapes import TensorMeta, predict
from .sparing import (
    FEWEST_SPARED_ELEMENTS,
    ValuesNeeded,
    is_spared,
    is_worth_sparing,
    mark_spared,
    refuse_spared,
)
from .stand_ins import ResultShapes, StandInCall
from .tape import Tape
from .unknown import EMPTY_OPS, Range, StorageValues, Unknown, cells_surely_written, filler_of

# Larger results are not computed. Floats seldom lead to an index, so their limit is lower.
_MAX_EXACT_FLOAT_BYTES = 8 << 20
_MAX_EXACT_INTEGER_BYTES = 96 << 20
_FEWEST_LARGE_ELEMENTS = 1 << 20
_MAX_STAND_IN_ELEMENTS = 1 << 20
_MAX_SHAPE_GUESS_ELEMENTS = 1 << 26
# Ops that take only a shape from their operand, and what they fill it with. None: an argument says.
_SHAPED_LIKE = {
    **dict.fromkeys(("zeros_like", "new_zeros", "empty_like", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), None),
}
# Their results can have a range although a float operand has none.
_IGNORE_OLD_VALUES = ("copy", "fill", "zero", "histc")
_HALF = (torch.float16, torch.bfloat16)


def extremes(tensor: Tensor) -> Range | None:
    """Return the lowest and highest value of an exact tensor, if it has finite ones."""
    if not tensor.numel() or tensor.is_complex() or tensor.layout is not torch.strided:
        return None
    low, high = (+end.item() for end in torch.aminmax(tensor))  # `+` makes an int of a bool
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None


class Engine(torchapi.TorchDispatchMode):
    """The dispatch mode of one pass. Every op of the model goes through it."""

    def __init__(
        self, ledger: OpLedger, guesses: Guesses, tape: Tape, on_host: bool, gpu: int = 0
    ) -> None:
        super().__init__()
        self.ledger = ledger
        self.guesses = guesses
        self.tape = tape
        self.on_host = on_host  # the job ran on the CPU, and drew only from the recorded generator
        self.placement = Placement(None if on_host else gpu)
        self.zeroes_empty = False  # otherwise `torch.empty` holds a filler
        self.used_filler = False
        self.may_spare = False
        self.has_spared = False
        self.has_sparse = False  # some `Unknown` stands for a sparse tensor
        self.generator_in_step = True  # the CPU generator is where the job's was
        self.drawing_on_host = False
        self.load_weight: Callable[[Unknown], Tensor | None] | None = None
        # It is given each call, and the function by which it must run it.
        self.observer: Callable[[OpCall, Callable[[OpCall], Any]], Any] | None = None
        self.writes: Counter[int] = Counter()  # by the storage of a real tensor
        # Real storages that hold unknown values. The tensor keeps the storage's id from reuse.
        self._overwritten: dict[int, tuple[StorageValues, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch wraps the handler, and imports Dynamo to do it

    # The way of an op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = facts_of(op)
        if facts.is_composite:  # under inference_mode, an op such as cross_entropy arrives whole
            with self:
                return op.decompose(*args, **kwargs)
        with torchapi.without_function_modes():
            if self.load_weight:
                args, kwargs = map_leaves(self._loaded, (args, kwargs), Unknown)
            if not facts.written and self.placement.casts(facts.name, kwargs):
                with self:
                    args, kwargs = self.placement.autocast(facts.name, args, kwargs)
            call = OpCall(op, args, kwargs)
            result = self.observer(call, self._dispatch) if self.observer else self._dispatch(call)
            if facts.written:
                self._count_writes(call.targets())
            elif self.placement.device and not facts.is_view:
                self.placement.put(tensors_in(result), self._has_device_input(call))
            if facts.is_foreign:
                self.step_over(op.name(), call.named)
            elif calls_asserting_ops(facts):
                self.ledger.note_hidden_ops()
            return result

    def _loaded(self, tensor: Unknown) -> Tensor:
        loaded = self.load_weight(tensor) if self.load_weight else None
        if loaded is None:
            return tensor
        self.placement.put([loaded], self.placement.is_on_device(tensor))
        return loaded

    def _has_device_input(self, call: OpCall) -> bool:
        return any(map(self.placement.is_on_device, call.inputs))

    def _dispatch(self, call: OpCall) -> Any:
        """Judge the op's operands. Then run it for real, spare it, or run it on shapes."""
        facts = call.facts
        if facts.is_view and not isinstance(call.args[0], Unknown):
            exact = True  # a view of overwritten memory stays overwritten, by its storage
        elif call.name in _SHAPED_LIKE and not self.is_exact(call.args[0]):
            return self._shaped_like(call)
        else:
            exact = all(map(self.is_exact, call.inputs))
        rule = rules_by_op().get(call.op)
        if self.has_spared and not facts.is_view and any(map(is_spared, call.inputs)):
            if rule or not call.only_computes():
                raise ValuesNeeded
            return self._spare(call)
        if rule:
            exact &= self._judge(rule, call)
        if facts.is_random:
            exact = self._draws_exactly(call, exact)
        if not exact:
            return self._run_on_shapes(call)
        if self.may_spare and not rule and _may_be_spared(call):
            return self._spare(call)
        if not self._is_too_large(call):
            try:
                return self._run_exactly(call)
            except (RuntimeError, IndexError) as error:
                # Shapes decide where the rule has passed what the CPU refuses, and where the CPU
                # lacks the kernel.
                is_half = any(tensor.dtype in _HALF for tensor in call.inputs)
                lacks_kernel = is_half or facts.is_foreign or isinstance(error, NotImplementedError)
                if not (rule or lacks_kernel):
                    raise
        return self._run_on_shapes(call)

    def _judge(self, rule: OpRule, call: OpCall) -> bool:
        """Enter each operand in the ledger, and return whether the op's CPU kernel may run."""
        on_host = self.placement.device is not None and not self._has_device_input(call)
        guessed = bool(self.guesses)
        may_run = True
        for limit in rule.limits(call.args, call.kwargs):
            if self.is_exact(limit.operand):
                may_run &= self.ledger.judge_values(rule.rule, limit, guessed, self.tape, on_host)
            else:
                known = limit.span_of_values(functools.partial(self.range_of, limit.operand))
                self.ledger.judge_range(rule.rule, limit, guessed, known)
                may_run = False
        return may_run

    def _draws_exactly(self, call: OpCall, exact: bool) -> bool:
        """Return whether a draw here gives the job's values. Only one that was on the host can."""
        has_host_inputs = bool(call.inputs) and not self._has_device_input(call)
        on_host = self.on_host or self.drawing_on_host or has_host_inputs
        if not on_host or call.kwargs.get("generator") is not None:
            return False
        if exact and self.generator_in_step:
            self.tape.reusable = False
            return True
        self.generator_in_step = False
        return False

    def _is_too_large(self, call: OpCall) -> bool:
        if call.facts.is_view or call.facts.written or self.load_weight:
            return False
        for meta in _results_if_large(call, _FEWEST_LARGE_ELEMENTS):
            is_float = meta.dtype.is_floating_point
            most = _MAX_EXACT_FLOAT_BYTES if is_float else _MAX_EXACT_INTEGER_BYTES
            if math.prod(meta.shape) * torchapi.item_size(meta.dtype) > most:
                self.generator_in_step &= not call.facts.is_random
                return True
        return False

    def _spare(self, call: OpCall) -> Any:
        self.has_spared = True
        result = map_leaves(Unknown, predict(call.op, call.args, call.kwargs), TensorMeta)
        mark_spared(leaves_in(result, Unknown), call.inputs)
        return result

    # Ops on exact tensors

    @passes_to_torch
    def _run_exactly(self, call: OpCall) -> Any:
        op = call.op
        if not all(map(self.is_exact, call.inputs)):  # a view of overwritten memory
            return op(*call.args, **call.kwargs)
        referred = self.tape.refer((call.args, call.kwargs))
        result = op(*call.args, **call.kwargs)
        if call.name in EMPTY_OPS:  # leftover memory would make a replay differ from run to run
            filler = self._filler(result.dtype)
            op = functools.partial(_filled, filler, op)
            result.fill_(filler)
        self.tape.add_op(op, referred, call.inputs, result, call.is_sized_by_data())
        return result

    def _filler(self, dtype: torch.dtype) -> int:
        filler = 0 if self.zeroes_empty else filler_of(dtype)
        self.used_filler |= filler != 0
        return filler

    def _shaped_like(self, call: OpCall) -> Tensor:
        """Run ``zeros_like(h)`` or the like as `full`. It is exact, whatever ``h`` holds."""
        meta = predict(call.op, call.args, call.kwargs)
        value = _SHAPED_LIKE[call.name]
        if call.name in EMPTY_OPS:
            value = self._filler(meta.dtype)
        elif value is None:
            value = call.args[-1]
        full = torch.ops.aten.full.default
        return self._dispatch(OpCall(full, (list(meta.shape), value), {"dtype": meta.dtype}))

    # Ops on unknown tensors

    def _run_on_shapes(self, call: OpCall) -> Any:
        if call.name == "_local_scalar_dense":
            return self._read_scalar(call.args[0])
        if call.name in HOST_TESTS:
            return self._branch(False)
        if call.is_sized_by_data():
            return self._run_sized_by_data(call)
        if call.name == "_is_all_true" and self.range_of(call.args[0]) != (0, 0):
            return torch.tensor(True)  # how torch validates arguments. A job that went on passed.
        shapes = self._shapes(call)
        if call.facts.written:
            return self._write(call, shapes.metas)
        if call.facts.is_view:
            view = functools.partial(self._view, call.args[0])
            result = map_leaves(view, shapes.metas, TensorMeta)
            outputs = leaves_in(result, Unknown)
            _follow_columns(call, outputs)
        else:
            result = self.unknowns_of(shapes)
            outputs = leaves_in(result, Unknown)
            self._set_ranges(call, outputs)
        wants_stand_ins = any(map(_keeps_stand_in, outputs)) and not call.facts.is_random
        if wants_stand_ins and not any(map(is_spared, outputs)):
            self._carry_stand_ins(call, outputs)
        return result

    def _read_scalar(self, tensor: Tensor) -> Any:
        known = self.range_of(tensor)
        plausible = self.stand_in(tensor).item()
        if known and known[0] == known[1]:
            return type(plausible)(known[0])
        if isinstance(plausible, bool):
            return self._branch(plausible)
        return self.guesses.number(plausible, known)

    def _branch(self, plausible: bool) -> bool:
        return self.guesses.branch(plausible, len(self.ledger.checks) + len(self.ledger.undecided))

    def _shapes(self, call: OpCall) -> ResultShapes:
        op_and_arguments = call.op, call.args, call.kwargs
        # A meta tensor would not keep a sparse layout.
        makes_sparse = call.kwargs.get("layout") not in (None, torch.strided)
        if makes_sparse and (shapes := self.run_on_stand_ins(*op_and_arguments, is_torchs=True)):
            return shapes
        try:
            return ResultShapes(predict(*op_and_arguments), is_steady=True, sparse=[])
        except Exception:
            shapes = self.run_on_stand_ins(*op_and_arguments, is_torchs=not call.facts.is_foreign)
            if shapes is None:
                raise
        self.ledger.note_hidden_ops()
        return shapes

    def run_on_stand_ins(
        self, function: Any, args: Any, kwargs: Any, is_torchs: bool
    ) -> ResultShapes | None:
        """Return the shapes that ``function`` gives, where no meta kernel says, or else None."""
        spans = {}
        for tensor in tensors_in((args, kwargs)):
            if not self.is_exact(tensor):
                spans[id(tensor)] = self.range_of(tensor)
            elif self.tape.is_live(tensor) and not (is_torchs and tensor.is_floating_point()):
                self.tape.reusable = False  # its values may have set a size
        shapes = StandInCall(function, args, kwargs, spans).shapes(is_torchs)
        if shapes and not shapes.is_steady:
            self.guesses.note_number()
            if not self.guesses.unsized:
                self.guesses.unsized = getattr(function, "__name__", "an op").partition(".")[0]
        return shapes

    def unknowns_of(self, shapes: ResultShapes) -> Any:
        result = map_leaves(Unknown, shapes.metas, TensorMeta)
        for output, sparse in zip(leaves_in(result, Unknown), shapes.sparse):
            output.sparse = sparse
            self.has_sparse |= bool(sparse)
        return result

    def _view(self, base: Tensor, meta: TensorMeta) -> Unknown:
        if meta.dtype == base.dtype:
            return Unknown(meta, self.contents(base))
        view = Unknown(meta)  # the same bits mean other numbers, so no range carries over
        view.contents.spared = is_spared(base)
        self.placement.put([view], self.placement.is_on_device(base))
        return view

    def _ranges(self, call: OpCall, outputs: Sequence[Tensor]) -> list[Range | None]:
        rule = RANGES.get(call.name)
        if rule is None or _passes_on_any_float(call, outputs):
            return [None] * len(outputs)
        found = rule(RangeCall(call.named, self.range_of))
        each = found if isinstance(found, list) else [found] * len(outputs)
        return [fit(known, output.dtype) for known, output in zip(each, outputs)]

    def _set_ranges(self, call: OpCall, outputs: list[Unknown]) -> None:
        for output, known in zip(outputs, self._ranges(call, outputs)):
            is_sort_order = call.name == "sort" and output is outputs[1]
            output.contents.range = known
            output.contents.is_permutation = is_sort_order or call.name == "randperm"
            if output.dtype is torch.bool:
                output.implications = implications_of(call.name, call.named, self.range_of)

    def _carry_stand_ins(self, call: OpCall, outputs: list[Unknown]) -> None:
        """Run the op on its operands' stand-ins, to get those of its outputs.

        That keeps guessed integers consistent with each other, as counts that add up to a total.
        """
        if any(tensor.numel() > _MAX_STAND_IN_ELEMENTS for tensor in (*call.inputs, *outputs)):
            return
        if self.guesses.lean and not all(map(_keeps_stand_in, leaves_in(call.inputs, Unknown))):
            return
        try:
            values = tensors_in(self._result_for_stand_ins(call))
        except (RuntimeError, IndexError):
            return
        for output, value in zip(outputs, values):
            if _keeps_stand_in(output):
                output.stand_in = value

    @passes_to_torch
    def _result_for_stand_ins(self, call: OpCall) -> Any:
        args, kwargs = map_leaves(self.stand_in, (call.args, call.kwargs), Tensor)
        return call.op(*args, **kwargs)

    @passes_to_torch
    def _run_sized_by_data(self, call: OpCall) -> Any:
        """Run an op such as `nonzero`. Where unknown values size its result, that is a guess."""
        for operand in call.sizing_operands():
            if self.is_exact(operand):
                read = _count_true if operand.dtype is torch.bool else Tensor.tolist
                self.tape.add_guard(operand, read)
            elif self.range_of(operand) not in ((0, 0), (1, 1)):
                self.guesses.note_number()
        if call.name in ("index", "masked_select"):
            selected = Unknown(_masked_meta(call, self.stand_in))
            self._set_ranges(call, [selected])
            if not selected.is_floating_point():
                self._carry_stand_ins(call, [selected])
            return selected
        if any(tensor.numel() > _MAX_SHAPE_GUESS_ELEMENTS for tensor in tensors_in(call.args)):
            raise Unreplayable(f"the size of {call.name}'s result depends on the weights")
        values = self._result_for_stand_ins(call)
        result = map_leaves(lambda value: Unknown(TensorMeta.of(value)), values, Tensor)
        if call.name == "_pack_padded_sequence":
            self.tape.reusable = False
            return result[0], values[1]  # torch reads the batch sizes directly
        outputs = leaves_in(result, Unknown)
        self._set_ranges(call, outputs)
        for output, value in zip(outputs, tensors_in(values)):
            output.stand_in = value
        if call.name == "nonzero":
            result.column_ranges = [(0, size - 1) for size in call.args[0].shape]
        return result

    # Writes of unknown values

    def _write(self, call: OpCall, metas: Any) -> Any:
        """Run an op that writes to its arguments. ``metas`` are the shapes of what it returns."""
        targets = call.targets()
        if torch.Tag.inplace_view in call.op.tags and call.name != "set":
            self._reshape(targets[0], metas)
            return targets[0]
        if call.name == "set" and isinstance(call.named.get("source"), Tensor):
            self.rebind(targets[0], call.named["source"])
            return targets[0]
        returns_targets = torchapi.returns_argument(call.op)
        if returns_targets:
            for target, meta in zip(targets, leaves_in(metas, TensorMeta)):
                if target.shape != meta.shape:  # torch resizes an `out=`
                    self._reshape(target, meta)
        for target, known in zip(targets, self._ranges(call, targets)):
            contents = self._made_unknown(target)
            contents.writes += 1
            contents.is_permutation = False
            if contents.unwritten:
                self._write_to_unwritten(call, target, contents)
            elif target.numel() == contents.size:
                contents.range = known
            else:
                contents.range = union(contents.range, known)
        if not call.facts.is_random and not any(map(Tensor.is_floating_point, targets)):
            self._carry_stand_ins(call, [])
        if metas is None or not returns_targets:
            return map_leaves(Unknown, metas, TensorMeta)
        returned = tuple(call.named.get(name) for name in call.facts.written)
        return returned[0] if isinstance(metas, TensorMeta) else returned

    def _write_to_unwritten(self, call: OpCall, target: Tensor, contents: StorageValues) -> None:
        """Write to what `torch.empty` made. Until it is full, its range is of the written cells."""
        given = map(call.named.get, ("src", "values", "value", "source"))
        source = next((value for value in given if value is not None), None)
        written = fit(self.range_of(source), target.dtype)
        if call.facts.is_random:
            written = self._ranges(call, [target])[0]
        is_first = contents.unwritten == contents.size and contents.writes == 1
        contents.range = written if is_first else union(contents.range, written)
        cells = cells_surely_written(call.name, call.named, target)
        contents.unwritten = max(0, contents.unwritten - cells)

    def _reshape(self, tensor: Tensor, meta: TensorMeta) -> None:
        """Give ``tensor`` another shape in place. If it grows, its values are unknown."""
        grows = math.prod(meta.shape) > tensor.numel()
        if isinstance(tensor, Unknown):
            torchapi.restride(tensor, meta.shape, meta.stride)
            if grows:
                tensor.contents = StorageValues(tensor.numel(), on_host=tensor.contents.on_host)
        elif grows:
            tensor.resize_(meta.shape)
            self._overwritten.pop(torchapi.storage_id(tensor), None)
            self.forget_values(tensor)
        else:
            tensor.as_strided_(meta.shape, meta.stride)

    def rebind(self, tensor: Tensor, source: Tensor) -> None:
        """Do ``tensor.data = source``, where one of the two is unknown."""
        with torchapi.unobserved():
            contents = self.contents(source) or StorageValues(source.numel(), self.range_of(source))
            if isinstance(tensor, Unknown):
                tensor.data = Unknown(TensorMeta.of(source))
                tensor.contents = contents
                tensor.stand_in = None
                tensor.weight_names = ()
            else:
                self.tape.reusable = False
                tensor.data = torch.empty(source.shape, dtype=source.dtype)
                self._overwritten[torchapi.storage_id(tensor)] = contents, tensor

    def forget_values(self, tensor: Tensor) -> None:
        """Make a tensor unknown, since a kernel that did not run here may have written to it."""
        with torchapi.unobserved():
            contents = self._made_unknown(tensor)
            self._count_writes([tensor])
        contents.range = None
        contents.unwritten = 0
        contents.writes += 1

    def _count_writes(self, targets: list[Tensor]) -> None:
        for target in targets:
            if not isinstance(target, Unknown) and target.layout is torch.strided:
                self.writes[torchapi.storage_id(target)] += 1

    def _made_unknown(self, target: Tensor) -> StorageValues:
        """Return what is known of the target's storage, whose views are all unknown from here on.

        Stale values would give a false fault.
        """
        if contents := self.contents(target):
            return contents
        whole = torch.empty(0, dtype=target.dtype).set_(target.untyped_storage())
        filler = filler_of(whole.dtype)
        written = whole[whole != filler] if self.used_filler and filler else whole
        self.tape.reusable &= not self.tape.is_live(target)
        contents = StorageValues(
            size=whole.numel(),
            range=extremes(written),
            on_host=not self.placement.is_on_device(target),
            unwritten=whole.numel() - written.numel(),
        )
        self._overwritten[torchapi.storage_id(target)] = contents, target
        return contents

    # What is known of a tensor

    def contents(self, tensor: Tensor) -> StorageValues | None:
        """Return what is known of the tensor's values, or None for an exact tensor."""
        if isinstance(tensor, Unknown):
            return tensor.contents
        if tensor.is_meta:
            return StorageValues(tensor.numel())
        if self._overwritten and tensor.layout is torch.strided:
            return self._overwritten.get(torchapi.storage_id(tensor), (None,))[0]
        return None

    def is_exact(self, tensor: Tensor) -> bool:
        return self.contents(tensor) is None

    def range_of(self, value: object) -> Range | None:
        """Return the range of a tensor or a number. The tape then holds only for that range."""
        if not isinstance(value, Tensor):
            if isinstance(value, (int, float)) and math.isfinite(value):
                return +value, +value
            return None
        contents = self.contents(value)
        if contents is None:
            self.tape.add_guard(value, extremes)
            return extremes(value)
        if contents.spared:
            raise ValuesNeeded
        if contents.range and not contents.unwritten:
            return contents.range
        return dtype_range(value.dtype)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Return a real tensor as it is, and plausible values for one that has none."""
        if not (isinstance(tensor, Unknown) or tensor.is_meta):
            return tensor
        refuse_spared([tensor])
        kept = getattr(tensor, "stand_in", None)
        if kept is None or kept.shape != tensor.shape:
            kept = self.guesses.invent(tensor, self.range_of(tensor))
            if isinstance(tensor, Unknown) and _keeps_stand_in(tensor):
                tensor.stand_in = kept
        return kept

    # Custom kernels

    def step_over(self, kernel: str, arguments: dict[str, Any], may_assert: bool = False) -> None:
        """Account for a custom kernel, into which no rule can see. With indices, it may assert."""
        self.ledger.note_hidden_ops()
        self.ledger.skipped.append((kernel, may_assert or has_indices(arguments)))
        self.note_kernel_call(kernel, arguments)

    def note_kernel_call(self, kernel: str, arguments: dict[str, Any]) -> None:
        with torchapi.unobserved():
            given = tuple(
                self._kernel_argument(name, tensor)
                for name, value in arguments.items()
                for tensor in tensors_in(value)
            )
        self.ledger.note_kernel_call(kernel, given)

    def _kernel_argument(self, name: str, tensor: Tensor) -> KernelArgument:
        end = None
        if self.is_exact(tensor) and tensor.dim() == 1 and has_indices(tensor):
            self.tape.add_guard(tensor, _end_of_offsets)
            end = _end_of_offsets(tensor)
        return KernelArgument(name if name.isidentifier() else "", tuple(tensor.shape), end)


def _results_if_large(call: OpCall, least: int) -> list[TensorMeta]:
    """Return the shapes of an op's results, unless they plainly have under ``least`` elements.

    The list is also empty where their size depends on the data.
    """
    sizes = [tensor.numel() for tensor in call.inputs]
    for argument in call.args:
        if isinstance(argument, list) and argument and isinstance(argument[0], int):
            sizes += argument
    if math.prod(max(size, 1) for size in sizes) >= least:
        with contextlib.suppress(Exception):
            return leaves_in(predict(call.op, call.args, call.kwargs), TensorMeta)
    return []


def _passes_on_any_float(call: OpCall, outputs: Sequence[Tensor]) -> bool:
    """Return whether the op makes only floats, from a float that may be anything, even NaN."""
    if call.facts.is_random or call.name in _IGNORE_OLD_VALUES:
        return False
    return all(map(Tensor.is_floating_point, outputs)) and any(
        isinstance(value, Unknown) and value.is_floating_point() and value.contents.range is None
        for value in call.named.values()
    )


def has_indices(value: Any) -> bool:
    return any(
        tensor.dtype in (torch.int64, torch.int32) and tensor.numel()
        for tensor in tensors_in(value)
    )


def _end_of_offsets(vector: Tensor) -> int | None:
    """Return its last value, if it rises from 0 or more as offsets do."""
    if vector.layout is not torch.strided or len(vector) < 2:
        return None
    if vector[0] < 0 or (vector.diff() < 0).any():
        return None
    return int(vector[-1])


def _may_be_spared(call: OpCall) -> bool:
    if call.facts.is_view or len(call.inputs) < 2 or not call.only_computes():
        return False
    return is_worth_sparing(_results_if_large(call, FEWEST_SPARED_ELEMENTS), call.inputs)


def _keeps_stand_in(tensor: Unknown) -> bool:
    """Return True for integers, and for floats that were made from them, as a one-hot gate is."""
    return bool(tensor.contents.range or dtype_range(tensor.dtype))


def _filled(filler: int, op: torchapi.Op, *args: Any, **kwargs: Any) -> Tensor:
    return op(*args, **kwargs).fill_(filler)


def _count_true(mask: Tensor) -> int:
    return int(mask.count_nonzero())


@passes_to_torch
def _masked_meta(call: OpCall, stand_in: Callable[[Tensor], Tensor]) -> TensorMeta:
    """Return the shape of what masks select from a tensor, if they held their stand-ins' values."""
    table = call.named["self"]
    if call.name == "masked_select":
        mask = stand_in(call.named["mask"])
        copies = math.prod(torch.broadcast_shapes(table.shape, mask.shape)) // max(mask.numel(), 1)
        return TensorMeta.dense([_count_true(mask) * copies], table.dtype)
    indices: list[Tensor | None] = []
    for index in call.named["indices"]:
        if not is_mask(index):
            indices.append(index)
            continue
        if index.shape != table.shape[len(indices) : len(indices) + index.dim()]:
            raise IndexError(
                f"a mask of shape {list(index.shape)} does not fit a tensor of {list(table.shape)}"
            )
        positions = torch.empty(_count_true(stand_in(index)), dtype=torch.long, device="meta")
        indices += [positions] * index.dim()
    return predict(torch.ops.aten.index.Tensor, (table, indices), {})


def _follow_columns(call: OpCall, outputs: list[Unknown]) -> None:
    """Give each column that is taken from a `nonzero` result the range of its own dimension."""
    columns = getattr(call.named.get("self"), "column_ranges", None)
    if columns and call.name in ("unbind", "select") and call.named.get("dim", 0) in (1, -1):
        chosen = columns if call.name == "unbind" else [columns[call.named["index"]]]
        for output, known in zip(outputs, chosen):
            output.contents = StorageValues(output.numel(), known)
