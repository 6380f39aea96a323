"""Apply the table of rules to every op that some code runs."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from replay import torchapi
from replay.cuda.limit import describe_breach, measure
from replay.cuda.rules import rules_by_op
from replay.results.finding import Site


class Judge(TorchDispatchMode):
    def __init__(self, stop):
        super().__init__()
        self.stop = stop
        self.ops = set()  # that have a rule
        self.findings = []
        self.refused = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if bound := rules_by_op().get(op):
            self.ops.add(bound.rule.op)
            limits = bound.limits(args, kwargs)
            for limit, extremes in zip(limits, measure(limits)):
                if not limit.allowed.covers(*extremes):
                    self.findings.append(
                        describe_breach(
                            limit, extremes, Site(bound.rule.op, None, None, limit.name)
                        )
                    )
                    if self.stop:
                        raise IndexError
        return op(*args, **kwargs)

    @property
    def on_cuda(self):
        """What the rules say that CUDA does."""
        if not self.findings:
            return "passes"
        return "unchecked" if self.findings[0].unchecked else "asserts"


def judge(call, *operands, stop=False):
    """``stop`` keeps a breach from the CPU's kernel, which may crash on it."""
    with Judge(stop) as mode:
        try:
            call(*operands)
        except (IndexError, RuntimeError):
            mode.refused = True
    return mode


@contextlib.contextmanager
def deterministic():
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torchapi.set_deterministic(True, True)
    try:
        yield
    finally:
        torchapi.set_deterministic(*before)
