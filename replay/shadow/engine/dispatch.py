"""Run a forward pass op by op, without its weights.

Most indices come from the batch and from sizes, and not from the weights. So a tensor is one of two
kinds. An exact one is a real CPU tensor with the job's values. An `Unknown` has a shape and perhaps
a range. An op on exact tensors runs for real, and any other gives `Unknown`s, by its meta kernel or
else by fallback.py. In ``table(ids + offset)`` the sum is exact, the lookup is judged on its true
indices, and the result is unknown.

Before an op runs, the `Ledger` judges its operands by CUDA's rule. An exact one passes or is the
fault. An unknown one passes if its range fits, and is undecided otherwise. Where Python reads an
unknown value, `Guesses` answers, and the pass is run again with other answers.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ...cuda.autocast import POLICIES
from ...cuda.rules import rules_by_op
from ..kernel_calls import KernelArgument
from .conditions import implications_of
from .guesses import Guesses
from .ledger import Ledger
from .op_facts import (
    HOST_TESTS,
    calls_asserting_ops,
    facts_of,
    is_mask,
    is_sized_by_data,
    only_computes,
    sizing_operands,
)
from .op_facts import OpFacts as OpFacts
from .placement import Placement
from .ranges import RANGES, Call, dtype_range, fit, union
from .shapes import TensorMeta, Unreplayable, hands_on, map_leaves, predict, tensors_in
from .sparing import (
    FEWEST_SPARED_ELEMENTS,
    ValuesNeeded,
    is_spared,
    is_worth_sparing,
    mark_spared,
    refuse_spared,
)
from .stand_ins import Answer, Fallback
from .tape import Tape
from .unknown import Contents, Range, Unknown
from .unwritten import EMPTY_OPS, cells_surely_written, filler_of

# Larger results are not computed. Floats seldom lead to an index, so their limit is lower.
_MAX_EXACT_BYTES = {True: 8 << 20, False: 96 << 20}
_MAX_STAND_IN_ELEMENTS = 1 << 20
_MAX_SHAPE_GUESS_ELEMENTS = 1 << 26
_SHAPED_LIKE = {
    **dict.fromkeys(("zeros_like", "new_zeros", "empty_like", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), None),
}
_HALF = (torch.float16, torch.bfloat16)


def extremes(tensor: Tensor) -> Range | None:
    if not tensor.numel() or tensor.is_complex() or tensor.layout is not torch.strided:
        return None
    low, high = (end.item() for end in torch.aminmax(tensor))
    return (+low, +high) if math.isfinite(low) and math.isfinite(high) else None


class Engine(torchapi.TorchDispatchMode):
    """The dispatch mode of one pass. Every op of the model goes through it."""

    def __init__(
        self, ledger: Ledger, guesses: Guesses, tape: Tape, on_host: bool, gpu: int = 0
    ) -> None:
        self.placement = Placement(None if on_host else gpu)
        self.zeroes_empty = False  # otherwise `torch.empty` holds a filler
        self.used_filler = False
        self.may_spare = self.has_spared = False
        self.has_sparse = False  # some `Unknown` stands for a sparse tensor
        self.writes: Counter[int] = Counter()  # by the storage of a real tensor
        super().__init__()
        self.ledger, self.guesses, self.tape = ledger, guesses, tape
        self.on_host = (
            on_host  # the job ran on the CPU, so all its draws came from the recorded generator
        )
        self.generator_in_step = True  # the CPU generator is where the job's was
        self.drawing_on_host = False
        self.load_weight: Callable[[Unknown], Tensor | None] | None = None
        self.observer: Callable[[OpFacts, Any, Any, Callable[[], Any]], Any] | None = (
            None  # it runs each op
        )
        self._overwritten: dict[
            int, tuple[Contents, Tensor]
        ] = {}  # real storages that hold unknown values

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch wraps the handler, and imports Dynamo to do it

    def contents(self, tensor: Tensor) -> Contents | None:
        """What is known of the tensor's values. None for an exact tensor."""
        if isinstance(tensor, Unknown):
            return tensor.contents
        if tensor.is_meta:
            return Contents(tensor.numel())
        if self._overwritten and tensor.layout is torch.strided:
            return self._overwritten.get(torchapi.storage_id(tensor), (None,))[0]
        return None

    def range_of(self, value: Any) -> Range | None:
        if not isinstance(value, Tensor):
            return (
                (+value, +value)
                if isinstance(value, (int, float)) and math.isfinite(value)
                else None
            )
        contents = self.contents(value)
        if contents is None:
            self.tape.add_guard(value, extremes)
            return extremes(value)
        if contents.spared:
            raise ValuesNeeded
        return (None if contents.unwritten else contents.range) or dtype_range(value.dtype)

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, Unknown) or tensor.is_meta):
            return tensor
        refuse_spared([tensor])
        kept = getattr(tensor, "stand_in", None)
        if kept is None or kept.shape != tensor.shape:
            kept = self.guesses.invent(tensor, self.range_of(tensor))
            if isinstance(tensor, Unknown) and _keeps_stand_in(tensor):
                tensor.stand_in = kept
        return kept

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = kwargs or {}, facts_of(op)
        if facts.is_composite:  # under inference_mode, an op such as cross_entropy arrives whole
            with self:
                return op.decompose(*args, **kwargs)
        with torchapi.without_function_modes():
            if self.load_weight:
                args, kwargs = map_leaves(self._loaded, (args, kwargs), Unknown)
            if self.placement.lower_dtype and not facts.written and facts.name in POLICIES:
                with self:
                    args, kwargs = self.placement.autocast(facts.name, args, kwargs) or (
                        args,
                        kwargs,
                    )
            if self.observer:
                result = self.observer(
                    facts, args, kwargs, lambda: self._dispatch(op, facts, args, kwargs)
                )
            else:
                result = self._dispatch(op, facts, args, kwargs)
            if facts.written:
                named = dict(zip(facts.arguments, args), **kwargs)
                self._count_writes(tensors_in([named.get(name) for name in facts.written]))
            if self.placement.device and not facts.is_view and not facts.written:
                inputs = tensors_in((args, kwargs))
                self.placement.put(
                    tensors_in(result), any(map(self.placement.is_on_device, inputs))
                )
            if facts.is_foreign:
                self.step_over(op.name(), dict(zip(facts.arguments, args), **kwargs))
            elif calls_asserting_ops(facts):
                self.ledger.stepped_over(None, may_assert=False)
            return result

    def step_over(self, kernel: str, arguments: dict[str, Any], may_assert: bool = False) -> None:
        """Account for a custom kernel, into which no rule can see. With indices, it may assert."""
        self.ledger.stepped_over(kernel, may_assert or has_indices(arguments))
        self.note_kernel_call(kernel, arguments)

    def note_kernel_call(self, kernel: str, arguments: dict[str, Any]) -> None:
        given = []
        with torchapi.unobserved():
            for name, value in arguments.items():
                for tensor in tensors_in(value):
                    end = None
                    if self.contents(tensor) is None and tensor.dim() == 1 and has_indices(tensor):
                        self.tape.add_guard(tensor, _end_of_offsets)
                        end = _end_of_offsets(tensor)
                    given.append(
                        KernelArgument(
                            name if name.isidentifier() else "", tuple(tensor.shape), end
                        )
                    )
        self.ledger.note_kernel_call(kernel, tuple(given))

    def run_on_stand_ins(
        self, function: Any, args: Any, kwargs: Any, is_torchs: bool
    ) -> Answer | None:
        """What ``function`` gives, where no meta kernel says. None if that cannot be found out."""
        spans = {}
        for tensor in tensors_in((args, kwargs)):
            if self.contents(tensor) is not None:
                spans[id(tensor)] = self.range_of(tensor)
            elif self.tape.is_live(tensor) and not (is_torchs and tensor.is_floating_point()):
                self.tape.reusable = False  # its values may have set a size
        answer = Fallback(function, args, kwargs, spans).answer(is_torchs)
        if answer and not answer.is_steady:
            self.guesses.note_number()
            self.guesses.unsized = (
                self.guesses.unsized or getattr(function, "__name__", "an op").partition(".")[0]
            )
        return answer

    def unknowns_of(self, answer: Answer) -> Any:
        result = map_leaves(Unknown, answer.metas, TensorMeta)
        outputs: list[Any] = tensors_in(result)
        for output, sparse in zip(outputs, answer.sparse):
            output.sparse = sparse
            self.has_sparse |= bool(sparse)
        return result

    def forget_values(self, tensor: Tensor) -> None:
        """Make a tensor unknown, since a kernel that did not run here may have written to it."""
        with torchapi.unobserved():
            contents = self._made_unknown(tensor)
            self._count_writes([tensor])
        contents.range, contents.unwritten = None, 0
        contents.writes += 1

    def _count_writes(self, targets: list[Tensor]) -> None:
        for target in targets:
            if not isinstance(target, Unknown) and target.layout is torch.strided:
                self.writes[torchapi.storage_id(target)] += 1

    def _made_unknown(self, target: Tensor) -> Contents:
        """Every alias of this memory is unknown from here on. Stale values would give a false fault."""
        contents = self.contents(target)
        if contents is None:
            whole = torch.empty(0, dtype=target.dtype).set_(target.untyped_storage())
            written = (
                whole[whole != filler_of(whole.dtype)]
                if self.used_filler and filler_of(whole.dtype)
                else whole
            )
            self.tape.reusable &= not self.tape.is_live(target)
            contents = Contents(
                whole.numel(), extremes(written), unwritten=whole.numel() - written.numel()
            )
            contents.on_host = not self.placement.is_on_device(target)
            self._overwritten[torchapi.storage_id(target)] = contents, target
        return contents

    def _loaded(self, tensor: Unknown) -> Tensor:
        loaded = self.load_weight(tensor) if self.load_weight else None
        if loaded is None:
            return tensor
        self.placement.put([loaded], self.placement.is_on_device(tensor))
        return loaded

    def _dispatch(self, op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        if facts.is_view and not isinstance(args[0], Unknown):
            exact = True  # a view of overwritten memory stays overwritten, by its storage
        elif facts.name in _SHAPED_LIKE and self.contents(args[0]) is not None:
            return self._shaped_like(op, facts, args, kwargs)
        else:
            exact = all(self.contents(tensor) is None for tensor in inputs)
        rule = rules_by_op().get(op)
        if self.has_spared and not facts.is_view and any(map(is_spared, inputs)):
            if rule or facts.written or not only_computes(facts, args, kwargs):
                raise ValuesNeeded
            return self._spare(op, args, kwargs, inputs)
        if rule:
            on_host = self.placement.device is not None and not any(
                map(self.placement.is_on_device, inputs)
            )
            for limit in rule.limits(args, kwargs):
                is_exact, known = (
                    self.contents(limit.operand) is None,
                    functools.partial(self.range_of, limit.operand),
                )
                exact &= self.ledger.judge(
                    rule.rule, limit, is_exact, known, bool(self.guesses), self.tape, on_host
                )
        if facts.is_random:
            exact = self._draws_exactly(exact, kwargs, inputs)
        if (
            exact
            and self.may_spare
            and not rule
            and _may_be_spared(op, facts, args, kwargs, inputs)
        ):
            return self._spare(op, args, kwargs, inputs)
        if exact and not self._is_too_large(op, facts, args, kwargs, inputs):
            try:
                return self._run_exactly(op, facts, args, kwargs, inputs)
            except (RuntimeError, IndexError) as error:
                # The rule has passed what the CPU refuses, or the CPU lacks this kernel. Shapes decide.
                lacking = isinstance(error, NotImplementedError) or any(
                    t.dtype in _HALF for t in inputs
                )
                if not (rule or lacking or facts.is_foreign):
                    raise
        return self._run_on_shapes(op, facts, args, kwargs, inputs)

    def _draws_exactly(self, exact: bool, kwargs: Any, inputs: list[Tensor]) -> bool:
        from_host = bool(inputs) and not any(map(self.placement.is_on_device, inputs))
        on_host = (self.on_host or self.drawing_on_host or from_host) and kwargs.get(
            "generator"
        ) is None
        if on_host and exact and self.generator_in_step:
            self.tape.reusable = False
            return True
        self.generator_in_step &= not on_host
        return False

    def _is_too_large(
        self, op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> bool:
        if facts.is_view or facts.written or self.load_weight:
            return False
        metas = _results_if_large(op, args, kwargs, inputs, 1 << 20)
        large = any(
            math.prod(o.shape) * o.dtype.itemsize > _MAX_EXACT_BYTES[o.dtype.is_floating_point]
            for o in metas
        )
        self.generator_in_step &= not (large and facts.is_random)
        return large

    def _spare(self, op: torchapi.Op, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        self.has_spared = True
        result = map_leaves(Unknown, predict(op, args, kwargs), TensorMeta)
        outputs: list[Any] = tensors_in(result)
        mark_spared(outputs, inputs)
        return result

    @hands_on
    def _run_exactly(
        self, op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> Any:
        if any(self.contents(tensor) is not None for tensor in inputs):
            return op(*args, **kwargs)
        referred = self.tape.refer((args, kwargs))
        result = op(*args, **kwargs)
        if facts.name in EMPTY_OPS:  # leftover memory would make a replay differ from run to run
            op = functools.partial(_filled, self._filler(result.dtype), op)
            result.fill_(self._filler(result.dtype))
        self.tape.add_op(op, referred, inputs, result, is_sized_by_data(facts, args, kwargs))
        return result

    def _filler(self, dtype: torch.dtype) -> int:
        filler = 0 if self.zeroes_empty else filler_of(dtype)
        self.used_filler |= filler != 0
        return filler

    def _shaped_like(self, op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any) -> Tensor:
        """``zeros_like(h)`` takes only the shape of ``h``, so it is exact."""
        meta, value = predict(op, args, kwargs), _SHAPED_LIKE[facts.name]
        if facts.name in EMPTY_OPS:
            value = self._filler(meta.dtype)
        full = torch.ops.aten.full.default
        arguments = list(meta.shape), args[-1] if value is None else value
        return self._dispatch(full, facts_of(full), arguments, {"dtype": meta.dtype})

    def _run_on_shapes(
        self, op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> Any:
        if facts.name == "_local_scalar_dense":
            return self.read_scalar(args[0])
        if facts.name in HOST_TESTS:
            return self._branch(False)
        named = dict(zip(facts.arguments, args), **kwargs)
        sizers = sizing_operands(facts, named) if is_sized_by_data(facts, args, kwargs) else []
        if sizers:
            return self._run_sized_by_data(op, facts, args, kwargs, named, sizers)
        if facts.name == "_is_all_true" and self.range_of(args[0]) != (0, 0):
            return torch.tensor(True)  # how torch validates arguments. A job that went on passed.
        answer = self._shapes(op, facts, args, kwargs)
        if facts.written:
            return self._write(op, facts, args, kwargs, named, answer.metas)
        if facts.is_view:
            result = map_leaves(lambda meta: self._view(args[0], meta), answer.metas, TensorMeta)
            _follow_columns(facts, named, tensors_in(result))
        else:
            result = self.unknowns_of(answer)
            self._set_ranges(facts, named, tensors_in(result))
        outputs = tensors_in(result)
        if any(map(_keeps_stand_in, outputs)) and not (
            facts.is_random or any(map(is_spared, outputs))
        ):
            self._carry_stand_ins(op, args, kwargs, inputs, outputs)
        return result

    def _shapes(self, op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any) -> Answer:
        makes_sparse = kwargs.get("layout") not in (
            None,
            torch.strided,
        )  # which a meta tensor would not keep
        if makes_sparse and (answer := self.run_on_stand_ins(op, args, kwargs, is_torchs=True)):
            return answer
        try:
            return Answer(predict(op, args, kwargs), is_steady=True, sparse=[])
        except Exception:
            answer = self.run_on_stand_ins(op, args, kwargs, is_torchs=not facts.is_foreign)
            if answer is None:
                raise
        self.ledger.stepped_over(None, may_assert=False)
        return answer

    def _view(self, base: Tensor, meta: TensorMeta) -> Unknown:
        if meta.dtype == base.dtype:
            return Unknown(meta, self.contents(base))
        view = Unknown(meta)
        view.contents.spared = is_spared(base)
        self.placement.put([view], self.placement.is_on_device(base))
        return view

    def _ranges(
        self, facts: OpFacts, named: dict[str, Any], outputs: list[Tensor]
    ) -> list[Range | None]:
        rule = RANGES.get(facts.name)
        operands = [
            value
            for value in named.values()
            if isinstance(value, Unknown) and value.is_floating_point()
        ]
        hopeless = all(t.is_floating_point() for t in outputs) and any(
            t.contents.range is None for t in operands
        )
        if rule is None or (
            hopeless and not facts.is_random and facts.name not in ("copy", "fill", "zero", "histc")
        ):
            return [None] * len(outputs)
        found = rule(Call(named, self.range_of))
        return [
            fit(known, t.dtype)
            for known, t in zip(
                found if isinstance(found, list) else [found] * len(outputs), outputs
            )
        ]

    def _set_ranges(self, facts: OpFacts, named: dict[str, Any], outputs: list[Any]) -> None:
        for output, known in zip(outputs, self._ranges(facts, named, outputs)):
            output.contents.range = known
            output.contents.is_permutation = facts.name == "randperm" or (
                facts.name == "sort" and output is outputs[1]
            )
            if output.dtype is torch.bool:
                output.implications = implications_of(facts.name, named, self.range_of)

    def _carry_stand_ins(
        self, op: torchapi.Op, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Any]
    ) -> None:
        """Keeps guessed integers consistent with each other, as counts that must add up to a total."""
        if any(tensor.numel() > _MAX_STAND_IN_ELEMENTS for tensor in (*inputs, *outputs)):
            return
        if self.guesses.lean and any(
            isinstance(t, Unknown) and not _keeps_stand_in(t) for t in inputs
        ):
            return
        try:
            plain_args, plain_kwargs = map_leaves(self.stand_in, (args, kwargs), Tensor)
            values = tensors_in(op(*plain_args, **plain_kwargs))
        except (RuntimeError, IndexError):
            return
        for output, value in zip(outputs, values):
            if _keeps_stand_in(output):
                output.stand_in = value

    def _write(
        self,
        op: torchapi.Op,
        facts: OpFacts,
        args: Any,
        kwargs: Any,
        named: dict[str, Any],
        metas: Any,
    ) -> Any:
        targets = [tensor for name in facts.written for tensor in tensors_in(named.get(name))]
        if torch.Tag.inplace_view in op.tags and facts.name != "set":
            self.reshape(targets[0], metas)
            return targets[0]
        if facts.name == "set" and isinstance(named.get("source"), Tensor):
            self.rebind(targets[0], named["source"])
            return targets[0]
        results: list[TensorMeta] = []
        map_leaves(results.append, metas if torchapi.returns_argument(op) else (), TensorMeta)
        for target, meta in zip(targets, results):
            if target.shape != meta.shape:  # torch resizes an `out=`
                self.reshape(target, meta)
        for target, known in zip(targets, self._ranges(facts, named, targets)):
            contents = self._made_unknown(target)
            contents.writes += 1
            contents.is_permutation = False
            if contents.unwritten:
                self._write_to_unwritten(contents, facts, named, target)
            else:
                contents.range = (
                    known if target.numel() == contents.size else union(contents.range, known)
                )
        if not any(target.is_floating_point() for target in targets) and not facts.is_random:
            self._carry_stand_ins(op, args, kwargs, tensors_in((args, kwargs)), [])
        if metas is None:
            return None
        returned = [named.get(name) for name in facts.written]
        if isinstance(metas, TensorMeta) and torchapi.returns_argument(op):
            return returned[0]
        return (
            tuple(returned)
            if torchapi.returns_argument(op)
            else map_leaves(Unknown, metas, TensorMeta)
        )

    def reshape(self, tensor: Tensor, meta: TensorMeta) -> None:
        """Give ``tensor`` another shape in place. If it grows, its values are unknown."""
        grows = math.prod(meta.shape) > tensor.numel()
        if isinstance(tensor, Unknown):
            torchapi.restride(tensor, meta.shape, meta.stride)
            if grows:
                tensor.contents = Contents(tensor.numel(), on_host=tensor.contents.on_host)
        elif grows:
            tensor.resize_(meta.shape)
            self._overwritten.pop(torchapi.storage_id(tensor), None)
            self.forget_values(tensor)
        else:
            tensor.as_strided_(meta.shape, meta.stride)

    def rebind(self, tensor: Tensor, source: Tensor) -> None:
        """As ``tensor.data = source``, where one of the two is unknown."""
        with torchapi.unobserved():
            contents = self.contents(source) or Contents(source.numel(), self.range_of(source))
            if isinstance(tensor, Unknown):
                tensor.data = Unknown(TensorMeta.of(source))
                tensor.contents, tensor.stand_in, tensor.weight_names = contents, None, ()
            else:
                self.tape.reusable = False
                tensor.data = torch.empty(source.shape, dtype=source.dtype)
                self._overwritten[torchapi.storage_id(tensor)] = contents, tensor

    def _write_to_unwritten(
        self, contents: Contents, facts: OpFacts, named: dict[str, Any], target: Tensor
    ) -> None:
        """Until every cell is written, ``range`` is that of the written ones."""
        given = (named.get(name) for name in ("src", "values", "value", "source"))
        written = fit(
            self.range_of(next((value for value in given if value is not None), None)), target.dtype
        )
        if facts.is_random:
            written = self._ranges(facts, named, [target])[0]
        is_first = contents.unwritten == contents.size and contents.writes == 1
        contents.range = written if is_first else union(contents.range, written)
        contents.unwritten = max(
            0, contents.unwritten - cells_surely_written(facts.name, named, target)
        )

    @hands_on
    def _run_sized_by_data(
        self,
        op: torchapi.Op,
        facts: OpFacts,
        args: Any,
        kwargs: Any,
        named: dict[str, Any],
        sizers: list[Tensor],
    ) -> Any:
        for sizer in sizers:
            if self.contents(sizer) is None:
                self.tape.add_guard(
                    sizer, _count_true if sizer.dtype is torch.bool else Tensor.tolist
                )
            elif self.range_of(sizer) not in ((0, 0), (1, 1)):
                self.guesses.note_number()
        if facts.name in ("index", "masked_select"):
            result = Unknown(_masked_meta(facts, named, self.stand_in))
            self._set_ranges(facts, named, [result])
            if not result.is_floating_point():
                self._carry_stand_ins(op, args, kwargs, tensors_in(args), [result])
            return result
        if any(tensor.numel() > _MAX_SHAPE_GUESS_ELEMENTS for tensor in tensors_in(args)):
            raise Unreplayable(f"the size of {facts.name}'s result depends on the weights")
        values = op(
            *map_leaves(self.stand_in, args, Tensor), **map_leaves(self.stand_in, kwargs, Tensor)
        )
        result = map_leaves(lambda value: Unknown(TensorMeta.of(value)), values, Tensor)
        if facts.name == "_pack_padded_sequence":
            self.tape.reusable = False
            return result[0], values[1]  # torch reads the batch sizes directly
        outputs: list[Any] = tensors_in(result)
        self._set_ranges(facts, named, outputs)
        for output, value in zip(outputs, tensors_in(values)):
            output.stand_in = value
        if facts.name == "nonzero":
            result.column_ranges = [(0, size - 1) for size in args[0].shape]
        return result

    def read_scalar(self, tensor: Tensor) -> Any:
        known, plausible = self.range_of(tensor), self.stand_in(tensor).item()
        if known and known[0] == known[1]:
            return type(plausible)(known[0])
        return (
            self._branch(plausible)
            if isinstance(plausible, bool)
            else self.guesses.number(plausible, known)
        )

    def _branch(self, plausible: bool) -> bool:
        return self.guesses.branch(plausible, len(self.ledger.checks) + len(self.ledger.undecided))


def _results_if_large(
    op: torchapi.Op, args: Any, kwargs: Any, inputs: list[Tensor], least: int
) -> list[TensorMeta]:
    """Empty where they plainly have fewer than ``least`` elements, or where their size depends on the data."""
    sizes = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], int)]
    ceiling = math.prod(max(t.numel(), 1) for t in inputs) * math.prod(
        max(n, 1) for size in sizes for n in size
    )
    metas: list[TensorMeta] = []
    if ceiling >= least:
        with contextlib.suppress(Exception):
            map_leaves(metas.append, predict(op, args, kwargs), TensorMeta)
    return metas


def has_indices(value: Any) -> bool:
    return any(
        tensor.dtype in (torch.int64, torch.int32) and tensor.numel()
        for tensor in tensors_in(value)
    )


def _end_of_offsets(vector: Tensor) -> int | None:
    """Its last value, if it rises from 0 or more as offsets do."""
    if (
        vector.layout is not torch.strided
        or len(vector) < 2
        or vector[0] < 0
        or (vector.diff() < 0).any()
    ):
        return None
    return int(vector[-1])


def _may_be_spared(
    op: torchapi.Op, facts: OpFacts, args: Any, kwargs: Any, inputs: list[Tensor]
) -> bool:
    if facts.is_view or facts.written or len(inputs) < 2 or not only_computes(facts, args, kwargs):
        return False
    return is_worth_sparing(
        _results_if_large(op, args, kwargs, inputs, FEWEST_SPARED_ELEMENTS), inputs
    )


def _keeps_stand_in(tensor: Tensor) -> bool:
    """Integers do, and so do floats that were made from them, as a one-hot gate is."""
    return isinstance(tensor, Unknown) and bool(tensor.contents.range or dtype_range(tensor.dtype))


def _filled(filler: int, op: torchapi.Op, *args: Any, **kwargs: Any) -> Tensor:
    return op(*args, **kwargs).fill_(filler)


def _count_true(mask: Tensor) -> int:
    return int(mask.count_nonzero())


@hands_on
def _masked_meta(
    facts: OpFacts, named: dict[str, Any], stand_in: Callable[[Tensor], Tensor]
) -> TensorMeta:
    table = named["self"]
    if facts.name == "masked_select":
        mask = stand_in(named["mask"])
        copies = math.prod(torch.broadcast_shapes(table.shape, mask.shape)) // max(mask.numel(), 1)
        return TensorMeta.dense([_count_true(mask) * copies], table.dtype)
    indices: list[Tensor | None] = []
    for index in named["indices"]:
        if is_mask(index):
            if index.shape != table.shape[len(indices) : len(indices) + index.dim()]:
                raise IndexError(
                    f"a mask of shape {list(index.shape)} does not fit a tensor of {list(table.shape)}"
                )
            indices += [
                torch.empty(_count_true(stand_in(index)), dtype=torch.long, device="meta")
            ] * index.dim()
        else:
            indices.append(index)
    return predict(torch.ops.aten.index.Tensor, (table, indices), {})


def _follow_columns(facts: OpFacts, named: dict[str, Any], outputs: list[Any]) -> None:
    """Each column of a nonzero() result indexes another dimension, and keeps that dimension's range."""
    columns = getattr(named.get("self"), "column_ranges", None)
    if columns and facts.name in ("unbind", "select") and named.get("dim", 0) in (1, -1):
        chosen = columns if facts.name == "unbind" else [columns[named["index"]]]
        for output, known in zip(outputs, chosen):
            output.contents = Contents(output.numel(), known)
