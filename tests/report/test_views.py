import re
from dataclasses import replace

import pytest

from replay.report.page import whole_page
from replay.results.diagnosis import PathStep
from tests.browser import CHROMIUM, chromium
from tests.support import SAMPLE

HOSTILE = "<script>document.title='ran'</script><pad>"
PROBE = """<script>
const view = document.querySelector('.replay'), marks = [...document.querySelectorAll('mark')];
const facts = [getComputedStyle(view).backgroundColor, view.scrollHeight < 1200, view.scrollWidth <= view.clientWidth];
document.body.textContent = 'PROBE ' + [...facts, document.title == 'ran', document.querySelectorAll('pad').length,
    marks.some(mark => mark.textContent.endsWith('<pad>')), document.querySelectorAll('rect.fails').length].join('|');
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize(
    ("scheme", "paper"), [(1, "rgb(255, 255, 255)"), (0, "rgb(21, 25, 30)")], ids=["light", "dark"]
)
def test_the_page_at_512_ranks_with_hostile_names(investigate, tmp_path, scheme, paper):
    report = investigate(SAMPLE).report(show_text=True).value
    report.fault.path[-1] = PathStep(HOSTILE, HOSTILE)
    report.samples[0].tokens[13] = HOSTILE
    report.batches.extend(
        [replace(batch, rank=rank) for batch in report.batches[:7] for rank in range(2, 512)]
    )
    fault = replace(report.fault, token=HOSTILE, module=HOSTILE, source=HOSTILE)
    page = whole_page(replace(report, fault=fault, summary=HOSTILE))
    assert "<script" not in page and not re.search("https?:|src=", page) and len(page) < 50_000
    # The page's own policy would block the probe, and would hide a failure to escape.
    (tmp_path / "page.html").write_text(page.replace("Content-Security-Policy", "off") + PROBE)
    seen = chromium(
        tmp_path / "page.html",
        "--dump-dom",
        "--window-size=1000,900",
        f"--blink-settings=preferredColorScheme={scheme}",
    )
    assert f"PROBE {paper}|true|true|false|0|true|1" in seen
