"""Which top-level packages are whose. Only the standard library is needed here."""

from __future__ import annotations

import functools
import os
from pathlib import Path

# These are libraries even when installed from a checkout, and a capture notes their versions.
LIBRARIES = {
    "torch", "transformers", "accelerate", "deepspeed", "peft", "trl",
    "lightning", "pytorch_lightning", "numpy",
}  # fmt: skip
# Their hooks and wrappers move, shard or compile a model, and do not change what it computes.
PLUMBING = (
    "accelerate", "deepspeed", "lightning", "pytorch_lightning",
    "torch.distributed", "torch._dynamo", "torch.amp", "torch.cuda.graphs",
)  # fmt: skip
# Their hooks are part of what a model computes.
COMPUTING_HOOKS = ("torch.nn.utils", "peft", "fastai.callback.hook")
# A replay must not import these: that takes seconds, and may need a compiler.
NEVER_IMPORTED = ("deepspeed",)
# Their collators keep one row a sample, in order.
ORDER_KEEPING_COLLATORS = ("transformers.", "trl.")
# Its loader hands on each batch only after it has fetched the next.
READS_AHEAD = "accelerate.data_loader"
# Their modules run on a CPU, so a replay never has to step over one.
REPLAYABLE_MODULES = ("torch.nn.", "transformers.models.", "transformers.activations")
# They wrap GPU kernels. A replay steps over their modules, and does without them where they do not
# import.
KERNEL_LIBRARIES = {
    "bitsandbytes", "liger_kernel", "triton", "flash_attn", "xformers", "apex",
    "transformer_engine", "torchao", "awq", "auto_gptq", "gptqmodel", "hqq",
    "mamba_ssm", "causal_conv1d", "unsloth",
}  # fmt: skip
# Their `__reduce__` and `__getstate__` are known to change nothing, so the recorder may call them.
PICKLE_HARMLESSLY = (*(f"{name}." for name in LIBRARIES), "kernels._internals.", "kernels.layer.")
# Libraries read these as they are imported. A replay runs torch's code, offline and uncompiled.
REPLAY_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "KERAS_BACKEND": "torch",
}


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_installed(filename: str, module: str) -> bool:
    """Whether pip put the module's file there, into an environment or a `--target` folder."""
    folders = filename.split(os.sep)
    if "site-packages" in folders or "dist-packages" in folders:
        return True
    package = package_of(module)
    for at, name in enumerate(folders):
        if name in (package, f"{package}.py"):
            home = os.sep.join(folders[:at])
            if home and package in _packages_installed_in(home):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _packages_installed_in(folder: str) -> frozenset[str]:
    try:
        records = Path(folder).glob("*.dist-info/RECORD")
        lists = [record.read_text(errors="replace") for record in records]
    except OSError:
        return frozenset()
    files = (line.partition(",")[0] for text in lists for line in text.splitlines())
    return frozenset(file.partition("/")[0].removesuffix(".py") for file in files)
