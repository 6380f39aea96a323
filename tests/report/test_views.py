import re
import runpy

import pytest

from replay.report import script
from replay.report.page import whole_page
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
    report = investigate(SAMPLE).report(show_text=True)
    report["fault"] |= dict.fromkeys(("token", "module", "source"), HOSTILE)
    report["fault"]["path"][-1] = {"module": HOSTILE, "type": HOSTILE}
    report["summary"] = report["samples"][0]["tokens"][13] = HOSTILE
    report["batches"] += [{**batch, "rank": rank} for batch in report["batches"][:7] for rank in range(2, 512)]
    page = whole_page(report)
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "derived"), [*((n, False) for n in script._CALLS), *((n, True) for n in script._RELATIONS)]
)
def test_each_exported_script_breaks_its_own_rule(name, derived, tmp_path):
    from tests.checks.test_rules import judge

    op, _, operand = name.partition(" ")
    chance = op in ("binary_cross_entropy", "multinomial", "bernoulli", "poisson")
    finding = {"op": op, "operand": operand, "derived": derived, "shape": [2, 3], "position": [1, 2], "ignore": -100}
    finding |= (
        {"kind": "probability", "value": "nan", "bound": None} if chance else {"kind": "index", "value": 9, "bound": 4}
    )
    (tmp_path / "bug.py").write_text(script.standalone_script(finding))
    mode, refused = judge(runpy.run_path, str(tmp_path / "bug.py"), stop=True)
    checked_directly = op in ("one_hot", "sparse_compressed_tensor")  # the CPU refuses these with no op dispatched
    assert refused and (checked_directly or (op in mode.ops and mode.breaches))
