"""Save every transformers architecture that can be shrunk with `save_pretrained`, and load it as
`--weights` does.

python -m benchmarks.weights_sweep [MODEL_TYPE...]
"""

from __future__ import annotations

import contextlib
import io
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import replay
from replay.shadow.checkpoint import Checkpoint
from replay.shadow.model.rebuild import rebuild
from replay.shadow.protocol import CheckpointMatch
from replay.store.capture import open_capture

from . import tiny_models

# Models with several towers, which tiny_models does not shrink: the class, and the config of each
# tower.
_TEXT = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_COMPOSITE = {
    "llava": "LlavaForConditionalGeneration",
    "llava_next": "LlavaNextForConditionalGeneration",
    "clip": "CLIPModel",
    "siglip": "SiglipModel",
}


class Recorded:
    """A live model, and the capture of one call to it."""

    def __init__(self, model: torch.nn.Module, call: Callable[[], object], folder: Path) -> None:
        self.model = model
        # The call is recorded before it runs, so it need not succeed.
        with (
            contextlib.redirect_stderr(io.StringIO()),
            replay.capture(folder, keep=True),
            contextlib.suppress(Exception),
        ):
            call()
        (rank,) = open_capture([folder]).ranks
        self.call = rank.batches[-1].calls[0]
        self.record = rank.model(self.call.model)
        self.shadow = rebuild(self.record, trusted=False)

    def load(self, weights: Path, trusted: bool = False) -> tuple[CheckpointMatch, list[str]]:
        """What the comparison says, and the parameters that do not get the live model's values."""
        checkpoint = Checkpoint(weights, self.record, trusted, self.shadow.modules).for_call(
            self.call
        )
        live = dict(self.model.named_parameters())
        wrong = []
        for name, parameter in self.shadow.root.named_parameters():
            loaded = checkpoint.load_for(parameter)
            if loaded is None or not torch.equal(loaded, live[name]):
                wrong.append(name)
        return checkpoint.compare(self.call), wrong


def scramble(model: torch.nn.Module) -> torch.nn.Module:
    """Norms and biases all start alike, which would hide a mix-up.

    Tables that are never saved stay as they are.
    """
    fixed = getattr(model, "_keys_to_ignore_on_save", None) or ()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and name not in fixed:
                parameter.normal_(0, 0.1)
    return model


def _build(model_type: str) -> torch.nn.Module:
    if model_type not in _COMPOSITE:
        return tiny_models.build(model_type)[1]
    cls = getattr(transformers, _COMPOSITE[model_type])
    vision = _VISION | {"image_size": 32, "patch_size": 8}
    return cls(cls.config_class(text_config=dict(_TEXT), vision_config=vision))


def sweep_one(model_type: str) -> list[str] | None:
    """What went wrong.

    None if the architecture cannot be built small, or the library cannot save it.
    """
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, "weights")
        try:
            model = scramble(_build(model_type))
            model.save_pretrained(weights, max_shard_size="20KB")
        except Exception:
            return None
        try:
            match, wrong = Recorded(model, model, Path(scratch, "capture")).load(weights)
        except Exception as error:
            return [f"{type(error).__name__}: {error}"]
    problems = [f"{name} is {'missing' if name in match.missing else 'wrong'}" for name in wrong]
    if not match.same:
        problems.append(f"same is {match.same}")
    return problems


def sweep(model_types: list[str]) -> dict[str, list[str]]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for model_type in model_types:
            problems = sweep_one(model_type)
            if problems is not None:
                results[model_type] = problems
            if problems:
                print(f"{model_type}: {len(problems)} problems, such as: {problems[0]}", flush=True)
    return results


def main() -> int:
    torch.set_num_threads(1)
    wanted = sys.argv[1:] or sorted({*tiny_models.architectures(), *_COMPOSITE})
    results = sweep(wanted)
    failed = sum(bool(problems) for problems in results.values())
    print(
        f"transformers {transformers.__version__}: "
        f"{len(results)} of {len(wanted)} architectures could be shrunk"
    )
    print(f"{len(results) - failed} load every parameter with its value; {failed} do not")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
