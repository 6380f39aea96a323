"""Store a capture of each named crash case in one archive:
``python -m tools.store_captures ARCHIVE CASE...``.
"""

from __future__ import annotations

import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support import SILENT_DEATH, capture, copy_case

from .portable import copy_portably


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main(archive: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz") as stored:
        for name in names:
            work, copy = Path(scratch, "work", name), Path(scratch, name)
            case, command = copy_case(name, work)
            capture(
                command, work, *case.get("capture_args", ()), env=SILENT_DEATH | case.get("env", {})
            )
            copy_portably(work / "crash_dir", copy / "run-0001-stored", work, keep_code=True)
            stored.add(copy, name, filter=_anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
