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
from ..batches import LoaderBatch
from ..program import Callee, Program, Value, named_inputs
from .loaders import LoaderUse

_WAYS: tuple[Callable[[Any, list[Any]], Any], ...] = (
    lambda tokenizer, prompts: tokenizer(text=prompts),
    lambda tokenizer, prompts: tokenizer(text=prompts, add_special_tokens=False),
    lambda tokenizer, prompts: tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, return_dict=True
    ),
)


@dataclass
class PromptTokenizer:
    """One way to make a generation's prompts from a field of the batch."""

    tokenizer: Any
    field: str
    way: Callable[[Any, list[Any]], Any]
    longest: int | None  # the trainer keeps only the end of a longer prompt
    callee: Callee

    def tokenised(self, batch: LoaderBatch) -> LoaderBatch:
        """The batch as the first call of a generation gets it."""
        rows = self.way(self.tokenizer, [sample[self.field] for sample in batch.value])["input_ids"]
        rows = [row[-(self.longest or len(row)) :] for row in rows]
        ids = torch.full((len(rows), max(map(len, rows))), self.tokenizer.pad_token_id or 0)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):
            ids[number, ids.shape[1] - len(row) :] = torch.tensor(row, dtype=torch.long)
            mask[number, ids.shape[1] - len(row) :] = 1
        value = {"input_ids": ids, "attention_mask": mask}
        return LoaderBatch(
            batch.position, value, lambda: replace(batch.provenance, collation="stacked")
        )

    def program_for(self, batch: LoaderBatch) -> Program:
        kwargs = {name: Value() for name in batch.value}
        record = replace(self.callee.record, inputs=named_inputs(kwargs), positional=0)
        callee = replace(self.callee, record=record)
        values = {(name,): value for name, value in kwargs.items()}
        return Program.of_call(callee, (), kwargs, batch.leaves, values)


def prompt_tokenizer_of(use: LoaderUse) -> PromptTokenizer | None:
    """Return the way that gives the ids of the loader's real steps, if any does."""
    trainer = use.trainer
    steps = [step for step in use.steps if step.generates and step.callees]
    if not (trainer and trainer.tokenizer and steps):
        return None
    samples = steps[0].batch.value
    if not (isinstance(samples, list) and isinstance(samples[0], Mapping)):
        return None
    longest = getattr(trainer.instance, "max_prompt_length", None)
    for field in samples[0]:
        for way in _WAYS:
            prompts = PromptTokenizer(trainer.tokenizer, field, way, longest, steps[0].callees[-1])
            with contextlib.suppress(Exception):  # most fields are no prompts
                made = (prompts.tokenised(step.batch).value["input_ids"] for step in steps)
                real = (_ids_of(step.callees[-1]) for step in steps)
                if all(map(torch.equal, made, real)):
                    return prompts
    return None


def _ids_of(callee: Callee) -> torch.Tensor:
    tree = callee.record.inputs
    key = next(leaf.key for leaf in leaves(tree) if leaf.path == ("input_ids",))
    return input_tensors(tree, callee.blobs)[key or ""]
