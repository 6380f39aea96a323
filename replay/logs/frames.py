"""A frame of a traceback, and whose code it is."""

from __future__ import annotations

import re
from dataclasses import dataclass

# Libraries that run a model without being part of it.
_PLUMBING = re.compile(
    r"(?:torch|functorch|triton|accelerate|deepspeed|peft|(?:pytorch_)?lightning(?:_fabric|_utilities)?|fairscale|apex"
    r"|bitsandbytes|numpy|ray|hydra|click|typer|fire|absl|wandb|tqdm|IPython|ipykernel|_?pytest|pluggy|replay)/"
    r"|transformers/(?:trainer|utils/)|typing_extensions"
)
# The same in a source checkout, where a folder of the user's could have the library's name.
_CHECKOUT = re.compile(
    r"(?:^|/)(?:torch/(?:nn|cuda|autograd|amp|optim|utils|distributed|distributions|functional|_[a-z_]+)(?:/|\.py)"
    r"|deepspeed/runtime/|replay/record/)"
)
_INSTALLED = re.compile(r".*(?:site|dist)-packages/")
_STANDARD = re.compile(
    r"/lib(?:64)?/python\d|^\w:/.*/[Ll]ib/(?:\w+/){0,2}\w+\.py$|/bin/[\w-]+$|\.exe/"
)
_GENERATED = re.compile(r"^<(?!ipython|stdin|cell|command)|torchinductor_")
_NOTEBOOK_CELL = re.compile(r"^(?:Cell|Input) In|ipython-input|ipykernel_\d|^<command-\d")


@dataclass
class Frame:
    file: str  # empty if the frame's header was lost
    line: int | None
    function: str
    source: str = ""
    marked: str = ""  # the part of the source that Python 3.11+ underlines

    @property
    def code(self) -> str:
        return self.marked or self.source

    @property
    def is_cell(self) -> bool:
        return _NOTEBOOK_CELL.search(self.file) is not None

    @property
    def is_installed(self) -> bool:
        return _INSTALLED.match(self._path) is not None

    @property
    def is_plumbing(self) -> bool:
        """Whether the code is torch's, Python's or a trainer's, rather than the user's or the model's."""
        if installed := _INSTALLED.match(self._path):
            return _PLUMBING.match(self._path, installed.end()) is not None
        return any(pattern.search(self._path) for pattern in (_CHECKOUT, _STANDARD, _GENERATED))

    @property
    def _path(self) -> str:
        return re.sub(r"\\+", "/", self.file)
