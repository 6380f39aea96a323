"""Inject a NaN at a random module, row and step of real architectures, and compare `nan_origin`
with the truth.

    python -m benchmarks.nan_sweep [--trials N] [--seed S] [--no-sync]
    python tests/simgpu/simgpu.py benchmarks/nan_sweep.py        # the same on the simulated device

An answer is exact, narrowed (to a module around the birth, or to none), or wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import random
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.utils.data import DataLoader

import replay
from replay.analysis.facts.ending import read_ending
from replay.analysis.nan.advice import report_origin
from replay.analysis.nan.origin import find_origin
from replay.results.diagnosis import NanOrigin
from replay.store.capture import open_capture

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, STEPS, VOCABULARY = 3, 5, 6, 40
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
}


class SequenceFirst(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 2)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0) for _ in range(2)
        )

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        hidden = self.embed(input_ids.T)
        for layer in self.layers:
            hidden = layer(hidden)
        return {"loss": nn.functional.cross_entropy(self.head(hidden.mean(0)), labels)}


def tokens(labelled: bool) -> Callable[[], dict[str, Tensor]]:
    def sample() -> dict[str, Tensor]:
        ids = torch.randint(2, VOCABULARY, (LENGTH,))
        return {"input_ids": ids, "labels": torch.randint(2, ()) if labelled else ids}

    return sample


def image() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(3, 16, 16), "labels": torch.randint(2, ())}


ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], Callable[[], dict[str, Tensor]]]] = {
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=4, **TEXT)),
        tokens(False),
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2)
        ),
        tokens(False),
    ),
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(num_hidden_layers=2, **TEXT)),
        tokens(True),
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY,
                d_model=16,
                d_kv=8,
                d_ff=24,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        tokens(False),
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(num_hidden_layers=2, image_size=16, patch_size=8, **TEXT)
        ),
        image,
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        image,
    ),
    "sequence-first": (SequenceFirst, tokens(True)),
}


@dataclass
class Trial:
    architecture: str
    stage: str
    step: int
    row: int
    accumulation: int
    checkpointing: str | None
    module: str | None = None


def batch_axis(output: Any) -> int | None:
    if not (
        isinstance(output, Tensor)
        and output.is_floating_point()
        and output.requires_grad
        and output.dim() > 1
    ):
        return None
    if output.dim() == 3 and output.shape[:2] == (LENGTH, BATCH):
        return 1
    return 0 if len(output) == BATCH else None


def modules_with_rows(model: nn.Module, batch: dict[str, Tensor]) -> list[str]:
    """Those that run once, and whose output has a row for each sample and reaches the loss."""
    calls: Counter[str] = Counter()
    reached: list[str] = []

    def note(name: str, output: Any) -> None:
        calls[name] += 1
        if batch_axis(output) is not None:
            output.register_hook(lambda _: reached.append(name))

    handles = [
        m.register_forward_hook(lambda _m, _i, o, n=n: note(n, o))
        for n, m in model.named_modules()
        if n
    ]
    model(**batch)["loss"].backward()
    model.zero_grad()
    for handle in handles:
        handle.remove()
    return sorted(name for name in reached if calls[name] == 1)


def spoil(output: Tensor, trial: Trial) -> Tensor:
    chosen = torch.zeros(output.shape, dtype=torch.bool)
    chosen.select(
        batch_axis(output) or 0 if output.requires_grad else int(len(output) != BATCH), trial.row
    ).fill_(True)
    chosen = chosen.to(output.device)
    if trial.stage == "forward" and trial.step % 2:
        return output.masked_fill(chosen, float("nan"))
    if trial.stage == "forward":
        return output + torch.where(chosen, float("nan"), 0.0)
    return output + (output * 0 + ~chosen).sqrt() * 0  # finite, with an infinite slope in that row


def train(trial: Trial, draw: random.Random, folder: Path, no_sync: bool) -> bool:
    """Returns whether the NaN lasted."""
    build, sample = ARCHITECTURES[trial.architecture]
    model = build().to(DEVICE).train()
    data = [sample() for _ in range(BATCH * (STEPS + 4))]
    loader, step = DataLoader(data, batch_size=BATCH), -1  # type: ignore[arg-type, var-annotated]
    if trial.stage == "data":
        data[trial.step * BATCH + trial.row]["pixel_values"][0, 1, 2] = float("nan")
    elif trial.stage != "update":
        trial.module = draw.choice(
            modules_with_rows(model, {k: v.to(DEVICE) for k, v in next(iter(loader)).items()})
        )
        target = model.get_submodule(trial.module)
        target.register_forward_hook(
            lambda _m, _i, output: spoil(output, trial) if step == trial.step else None
        )
    if trial.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": trial.checkpointing == "reentrant"})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with (
        contextlib.redirect_stderr(io.StringIO()) as said,
        replay.capture(folder, last=3, keep=True, no_sync=no_sync),
    ):
        for step, batch in enumerate(loader):
            model(**{key: value.to(DEVICE) for key, value in batch.items()})["loss"].backward()
            if (step + 1) % trial.accumulation == 0:
                if trial.stage == "update" and step == trial.step:
                    optimizer.param_groups[0]["lr"] = float("nan")
                optimizer.step()
                optimizer.zero_grad()
    lasted = not all(parameter.isfinite().all() for parameter in model.parameters())
    assert (
        said.getvalue().count("replay: ") == said.getvalue().count("replay: warning") == lasted
    ), said.getvalue()
    return lasted


def grade(trial: Trial, origin: NanOrigin | None) -> str:
    if origin is None:
        return "WRONG: no origin"
    rows = [sample.dataset_index for sample in origin.samples]
    truth = [] if trial.stage == "update" else [trial.step * BATCH + trial.row]
    holds = origin.module is not None and f"{trial.module}.".startswith(
        f"{origin.module}.".lstrip(".")
    )
    was_masked = (trial.stage, origin.stage, origin.op) == (
        "forward",
        "backward",
        None,
    )  # the loss stayed finite
    if origin.step != trial.step or (origin.stage != trial.stage and not was_masked):
        return "WRONG: step or stage"
    if rows not in (truth, []):
        return "WRONG: row"
    if origin.module != trial.module and not (origin.narrowed and (origin.module is None or holds)):
        return "WRONG: module"
    if origin.module is None and trial.module and not origin.narrowed:
        return "WRONG: module"
    place = (
        "exact" if origin.module == trial.module else "narrowed" if origin.module else "no module"
    )
    return place if rows == truth else f"{place}, no row"


def draw_trial(draw: random.Random) -> Trial:
    name = draw.choice(list(ARCHITECTURES))
    stages = (
        ["forward"] * 5
        + ["backward"] * 2
        + ["update"]
        + ["data"] * (ARCHITECTURES[name][1] is image)
    )
    stage, accumulation, step = (
        draw.choice(stages),
        draw.choice([1, 1, 2]),
        draw.randrange(1, STEPS),
    )
    can_checkpoint = name not in ("resnet", "sequence-first")
    checkpointing = draw.choice([None, None, "reentrant", "recomputed"]) if can_checkpoint else None
    step |= accumulation - 1 if stage == "update" else 0
    return Trial(name, stage, step, draw.randrange(BATCH), accumulation, checkpointing)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-sync", action="store_true")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    grades: Counter[tuple[str, str]] = Counter()
    for seed in range(options.seed, options.seed + options.trials):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        trial = draw_trial(draw)
        with tempfile.TemporaryDirectory() as folder:
            lasted = train(trial, draw, Path(folder), options.no_sync)
            capture = open_capture([Path(folder)])
            found = find_origin(capture, None, [], read_ending(capture))
            origin = report_origin(found) if found else None
        result = (
            grade(trial, origin)
            if lasted
            else "WRONG: it did not last"
            if origin
            else "did not last"
        )
        grades[trial.stage + ", checkpointed" * bool(trial.checkpointing), result] += 1
        if result.startswith("WRONG"):
            print(f"{result}, seed {seed}: {trial}\n  {origin}", flush=True)
    for (stage, result), count in sorted(grades.items()):
        print(f"{DEVICE:5}{stage:24}{result:20}{count:4}")
    named = sum(
        count for (_, result), count in grades.items() if result.startswith(("exact", "narrowed"))
    )
    lasted = sum(count for (_, result), count in grades.items() if result != "did not last")
    print(f"placed in a module, a layer, the data or the update: {named} of {lasted} that lasted")
    return int(any(result.startswith("WRONG") for _, result in grades))


if __name__ == "__main__":
    sys.exit(main())
