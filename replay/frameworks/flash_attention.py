"""Flash attention as models reach it.

The code that unpads its inputs indexes, so only the kernel is replaced.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

_UTILITIES = "transformers.modeling_flash_attention_utils"
_PACKAGES = ("flash_attn", "flash_attn_interface")
_LOADED_FUNCTION = re.compile(r"_\w*_fn")
IMPLEMENTATION = "flash_attention_2"

# Takes the queries, the values and all arguments.
Attention = Callable[[Any, Any, dict[str, Any]], Any]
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
    """Stand in for a kernel. transformers reads this signature, to learn what it supports."""
    offsets = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), args))
    return _current[-1](q, v, {"q": q, "k": k, "v": v, **offsets, **kwargs})


def stand_in_for(module: str, name: str) -> Callable[..., Any] | None:
    """Return what replaces a kernel that a model's own code imported, or None if it is none."""
    is_kernel = name in ("flash_attn_func", "flash_attn_varlen_func")
    return _kernel if is_kernel and module.partition(".")[0] in _PACKAGES else None


def can_replace_kernels() -> bool:
    return hasattr(sys.modules.get(_UTILITIES), "_loaded_implementation")


@contextlib.contextmanager
def kernels_replaced(attention: Attention) -> Iterator[None]:
    """Within the block, send each call of a flash attention kernel to ``attention``."""
    with contextlib.ExitStack() as stack:
        _current.append(attention)
        stack.callback(_current.pop)
        if can_replace_kernels():
            utilities: Any = sys.modules[_UTILITIES]
            with_cache = [None] if hasattr(utilities, "_flash_with_kvcache_fn") else []
            found = _kernel, _kernel, *with_cache, utilities._pad_input, utilities._unpad_input
            loaded = filter(_LOADED_FUNCTION.fullmatch, vars(utilities))
            replaced: dict[str, Any] = dict.fromkeys([*loaded, "_loaded_implementation"])
            replaced["_lazy_imports"] = lambda *args, **kwargs: found
            stack.enter_context(patch.multiple(utilities, **replaced))
        yield
