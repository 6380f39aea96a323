"""Rebuild captures/llama-pad-token: the demo's capture, less this machine's paths and name, and the pickled code."""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path

from replay.store.reader import read_record
from replay.store.writer import Blob, write_record
from tests.support import ROOT, SAMPLE

from .demo import crash


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        capture = crash(Path(work))
        local = {
            sysconfig.get_path("purelib"): "site-packages",
            sysconfig.get_path("stdlib"): "python",
            sys.prefix: "venv",
            f"{os.path.realpath(work)}/": "",
            f"{ROOT}/": "",
            socket.getfqdn(): "node-0",
            socket.gethostname(): "node-0",
        }

        def scrub(text: str) -> str:
            for ours, neutral in local.items():
                text = re.sub(rf"(?<![A-Za-z]){re.escape(ours)}" + r"\b" * ours[-1].isalnum(), neutral, text)
            return text

        shutil.rmtree(SAMPLE, ignore_errors=True)
        for path in capture.rglob("*.safetensors"):
            record = read_record(path)
            body, blobs = json.loads(scrub(json.dumps(record.body))), record.blobs()
            if body["kind"] == "model":  # only our key signed it, and a stock model is rebuilt without it
                del blobs["code"]
                body["signature"] = None
            if "log" in blobs:
                blobs["log"] = Blob.raw(scrub(blobs["log"].data.decode()).encode())
            target = SAMPLE / "run-0001-sample" / Path(*path.relative_to(capture).parts[1:])
            target.parent.mkdir(parents=True, exist_ok=True)
            write_record(str(target), body, blobs, share=True)


if __name__ == "__main__":
    main()
