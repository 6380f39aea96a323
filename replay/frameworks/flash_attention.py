"""Flash attention as models reach it. The code that unpads its inputs indexes, so only the kernel is replaced."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

_UTILITIES = "transformers.modeling_flash_attention_utils"
_PACKAGES = ("flash_attn", "flash_attn_interface")
IMPLEMENTATION = "flash_attention_2"

Attention = Callable[
    [Any, Any, dict[str, Any]], Any
]  # takes the queries, the values and all arguments
_current: list[Attention] = []


def _kernel(
    q: Any,
    k: Any,
    v: Any,
    *args: Any,
    softcap: Any = None,
    s_aux: Any = None,
    dropout_p: Any = 0,
    **kwargs: Any,
) -> Any:
    """transformers reads the signature, to learn what the kernel supports."""
    offsets = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), args))
    return _current[-1](q, v, {"q": q, "k": k, "v": v, **offsets, **kwargs})


def stand_in_for(module: str, name: str) -> Callable[..., Any] | None:
    """For a kernel that a model's own code imported."""
    is_kernel = name in ("flash_attn_func", "flash_attn_varlen_func")
    return _kernel if is_kernel and module.partition(".")[0] in _PACKAGES else None


def can_replace_kernels() -> bool:
    return hasattr(sys.modules.get(_UTILITIES), "_loaded_implementation")


@contextlib.contextmanager
def kernels_replaced(attention: Attention) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _current.append(attention)
        stack.callback(_current.pop)
        if can_replace_kernels():
            utilities: Any = sys.modules[_UTILITIES]
            kernels = (
                [_kernel, _kernel, None]
                if hasattr(utilities, "_flash_with_kvcache_fn")
                else [_kernel, _kernel]
            )
            found = (*kernels, utilities._pad_input, utilities._unpad_input)
            loaded = {
                name: None
                for name in vars(utilities)
                if name.startswith("_") and name.endswith("_fn")
            }
            replaced: dict[str, Any] = {
                **loaded,
                "_loaded_implementation": None,
                "_lazy_imports": lambda *args, **kwargs: found,
            }
            stack.enter_context(patch.multiple(utilities, **replaced))
        yield
