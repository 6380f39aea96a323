"""The names under which wrappers and PEFT save a parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..transformers_models import ADAPTER_PACKAGE

# Parts of a name that a wrapper adds: DDP, torch.compile, FSDP, activation checkpointing and Lightning, then PEFT.
_WRAPPING = frozenset(
    (
        "module",
        "_orig_mod",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
        "_forward_module",
        "_original_module",
    )
) | frozenset(("base_layer", "original_module", "token_adapter"))
_BY_ADAPTER = (":ModuleDict", ":ParameterDict", ":BufferDict")


def plain_name(name: str) -> str:
    """The name as it would read with no wrapper at any level."""
    *modules, last = name.split(".")
    return ".".join([*(part for part in modules if part not in _WRAPPING), last])


class AdapterTensor(NamedTuple):
    adapter: str
    saved_as: str  # PEFT leaves the adapter's name out of its files


def adapter_tensor(name: str, classes: Mapping[str, str]) -> AdapterTensor | None:
    """Which PEFT adapter a tensor belongs to, or None. ``classes`` holds the class of each module, by name."""
    parts = name.split(".")
    for at in range(1, len(parts)):
        owner, holder = ".".join(parts[: at - 1]), ".".join(parts[:at])
        if classes.get(owner, "").startswith(ADAPTER_PACKAGE) and classes.get(holder, "").endswith(
            _BY_ADAPTER
        ):
            return AdapterTensor(parts[at], _saved_as(parts, at, classes))
    return None


def _saved_as(parts: list[str], at: int, classes: Mapping[str, str]) -> str:
    before, holder, after = parts[: at - 1], parts[at - 1], parts[at + 1 :]
    if holder == "modules_to_save":
        return ".".join([*before, *after])
    if holder == "lora_magnitude_vector":
        return ".".join([*before, holder])
    # Other prompt encoders are saved by their output, which is none of their parameters.
    if classes.get(".".join(parts[: at + 1]), "").endswith(":PromptEmbedding"):
        return ".".join([*before, "prompt_embeddings"])
    return ".".join([*before, holder, *after])
