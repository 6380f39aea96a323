"""Copy a capture without the paths and the name of the machine that made it, so that it can be
committed.
"""

from __future__ import annotations

import getpass
import json
import os
import re
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path

from replay.store.files import UnfinishedRecord
from replay.store.format import DRAFT
from replay.store.reader import read_record
from replay.store.writer import Blob, write_record
from tests.support import ROOT


def copy_portably(capture: Path, target: Path, work: Path, keep_code: bool) -> None:
    """``target`` becomes the run's folder. ``work`` is where the job ran."""
    local = {
        sysconfig.get_path("purelib"): "site-packages",
        sysconfig.get_path("stdlib"): "python",
        sys.prefix: "venv",
        f"{os.path.realpath(work)}/": "",
        f"{ROOT}/": "",
        f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}": "inductor-cache",
        socket.getfqdn(): "node-0",
        socket.gethostname(): "node-0",
    }

    def scrub(text: str) -> str:
        for ours, neutral in local.items():
            boundary = r"\b" if ours[-1].isalnum() else ""
            text = re.sub(rf"(?<![A-Za-z]){re.escape(ours)}{boundary}", neutral, text)
        return text

    for path in capture.rglob("*.safetensors"):
        if path.stem == DRAFT:
            continue
        try:
            record = read_record(path)
        except UnfinishedRecord:  # the rank was killed as it wrote
            continue
        body, blobs = json.loads(scrub(json.dumps(record.to_json()))), record.blobs()
        if body["kind"] == "model":
            body["signature"] = None  # only the maker's key could check it
            if not keep_code:
                del blobs["code"]
            elif "code" in blobs:  # a pickle counts its strings' bytes, so the length must stay
                prefix = os.fsencode(sys.base_prefix)
                blobs["code"] = Blob.raw(
                    bytes(blobs["code"].data).replace(prefix, b"python".ljust(len(prefix), b"/"))
                )
        if "log" in blobs:
            blobs["log"] = Blob.raw(scrub(blobs["log"].data.decode()).encode())
        copy = target / Path(*path.relative_to(capture).parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_record(str(copy), body, blobs, share=True)
