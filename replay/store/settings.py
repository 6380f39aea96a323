"""What a capture is asked to do, and how that reaches the job's processes."""

from __future__ import annotations

import base64
import json
import os
from dataclasses import asdict, dataclass

# deepspeed hands other nodes only the variables with a few prefixes, and PYTHON is one. It escapes
# nothing in their values, so the settings travel as base32.
VARIABLE = "PYTHON_REPLAY_CAPTURE"
PREFLIGHT_VARIABLE = "PYTHON_REPLAY_PREFLIGHT"
DEFAULT_DIR = "crash_dir"
DEFAULT_LAST = 8
DEFAULT_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Settings:
    """The options of one recording."""

    run_dir: str
    last: int = DEFAULT_LAST
    max_bytes: int = DEFAULT_MAX_BYTES
    guard: bool = False
    share: bool = False
    host: str = ""  # where `replay capture` runs
    no_sync: bool = False
    preflight: bool = False
    max_batches: int | None = None  # of a loader, in a preflight

    @property
    def record_bytes(self) -> int:
        """The most that one record may hold. A batch is usually two: a fetch and a call."""
        return min(self.max_bytes // (2 * (self.last + 1)), 1 << 30)

    def encode(self) -> str:
        return base64.b32encode(json.dumps(asdict(self)).encode()).decode().rstrip("=")

    @classmethod
    def from_environment(cls) -> Settings:
        text = os.environ[VARIABLE]
        return cls(**json.loads(base64.b32decode(text + "=" * (-len(text) % 8))))
