"""Render the sample capture's page in headless Chromium, for the README."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import replay
from tests.browser import chromium
from tests.support import ROOT, SAMPLE

if __name__ == "__main__":
    os.chdir(ROOT)  # the report names the capture's folder
    with tempfile.TemporaryDirectory() as work:
        page = Path(work, "page.html")
        page.write_text(
            replay.load(SAMPLE.relative_to(ROOT)).diagnose().to_html(), encoding="utf-8"
        )
        chromium(
            page,
            f"--screenshot={ROOT / 'docs' / 'report.png'}",
            "--window-size=980,830",
            "--hide-scrollbars",
        )
