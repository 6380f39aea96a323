"""Rebuild captures/llama-pad-token: the demo's capture, less the pickled code, which a stock model
does not need.
"""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from tests.support import SAMPLE

from .demo import crash
from .portable import copy_portably


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        capture = crash(Path(work))
        shutil.rmtree(SAMPLE, ignore_errors=True)
        copy_portably(capture, SAMPLE / "run-0001-sample", Path(work), keep_code=False)


if __name__ == "__main__":
    main()
