"""Check the prompts of a trainer that tokenises text and generates from it, as GRPO's does.

No trace leads from a text to its ids. So each usual way of tokenising a field of the batch is
tried, and one that gives exactly the ids of the real steps then stands for the trainer's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...shadow.model.inputs import input_tensors
from ...store.tree import leaves
from ..batches import Batch
from ..program import Callee, Node, Program, Value, layout_of
from .loaders import LoaderUse

_WAYS: tuple[Callable[[Any, list[Any]], Any], ...] = (
    lambda tokenizer, prompts: tokenizer(text=prompts),
    lambda tokenizer, prompts: tokenizer(text=prompts, add_special_tokens=False),
    lambda tokenizer, prompts: tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, return_dict=True
    ),
)


@dataclass
class Prompts:
    tokenizer: Any
    field: str
    way: Callable[[Any, list[Any]], Any]
    longest: int | None  # the trainer keeps only the end of a longer prompt
    callee: Callee

    def tokenised(self, batch: Batch) -> Batch:
        """The batch as the first call of a generation gets it."""
        rows = self.way(self.tokenizer, [sample[self.field] for sample in batch.value])["input_ids"]
        rows = [row[-(self.longest or len(row)) :] for row in rows]
        ids = torch.full((len(rows), max(map(len, rows))), self.tokenizer.pad_token_id or 0)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):
            ids[number, ids.shape[1] - len(row) :] = torch.tensor(row, dtype=torch.long)
            mask[number, ids.shape[1] - len(row) :] = 1
        value = {"input_ids": ids, "attention_mask": mask}
        return Batch(batch.position, value, lambda: replace(batch.provenance, collation="stacked"))

    def program_for(self, batch: Batch) -> Program:
        kwargs = {name: Value() for name in batch.value}
        tree = {"t": "dict", "pairs": [[name, None] for name in kwargs]}
        callee = replace(self.callee, record=replace(self.callee.record, inputs=tree, positional=0))
        inputs = {(name,): value for name, value in kwargs.items()}
        return Program(
            layout_of(batch.leaves),
            inputs,
            [Node("call", callee, (), kwargs)],
            on_device=frozenset(inputs),
        )


def prompts_of(use: LoaderUse) -> Prompts | None:
    trainer = use.start and use.start.trainer
    steps = [step for step in use.steps if step.generates and step.callees]
    if not (trainer and trainer.tokenizer and steps):
        return None
    samples = steps[0].batch.value
    if not (isinstance(samples, list) and isinstance(samples[0], Mapping)):
        return None
    longest = getattr(trainer.instance, "max_prompt_length", None)
    for field in samples[0]:
        for way in _WAYS:
            prompts = Prompts(trainer.tokenizer, field, way, longest, steps[0].callees[-1])
            with contextlib.suppress(Exception):  # most fields are no prompts
                made = (prompts.tokenised(step.batch).value["input_ids"] for step in steps)
                if all(
                    torch.equal(ids, _ids_of(step.callees[-1])) for ids, step in zip(made, steps)
                ):
                    return prompts
    return None


def _ids_of(callee: Callee) -> torch.Tensor:
    tree = callee.record.inputs
    key = next(leaf.key for leaf in leaves(tree) if leaf.path == ("input_ids",))
    return input_tensors(tree, callee.blobs)[key or ""]
