"""What the user docs of a release have shown keeps working. Names that no doc shows may change.

Add to these lists when a release documents more. Take from them only with an upgrade step in
CHANGELOG.md.
"""

import inspect
import json

import pytest
import torch
from click.testing import CliRunner

import replay
import replay.logs
from replay.cli import main
from replay.results.diagnosis import Report
from tests.report.test_keys import keys_of
from tests.support import ROOT

LOG = ROOT / "tests" / "logs" / "samples" / "rank-prefixes-interleaved.log"
# Each as the docs write it. A name in capitals is only ever passed by position.
CALLS = (
    "load(PATH, trust=False, attempt=None)",
    "capture(DIR, last=8, guard=False, keep=False, max_bytes=256 << 20, share=False, "
    "no_sync=False)",
    "explain()",
    "explain(ERROR)",
    "preflight(model, loader, step=None, max_batches=None)",
    "logs.explain_bytes(DATA)",
    "logs.explain_stream(FILE)",
    "Crash.batch(SELF, rank=0, step=None, call=0, loader=False)",
    "Crash.diagnose(SELF, weights=None, trust=False, show_text=False)",
    "Crash.bisect(SELF)",
    "Crash.scan(SELF, DATA, column=None, dtype=None)",
    "Crash.check(SELF, model=None, batch=None)",
    "Crash.debug(SELF)",
    "Diagnosis.to_dict(SELF)",
    "Diagnosis.to_html(SELF)",
    "Preflight.to_dict(SELF)",
)
FLAGS = {
    "capture": "dir last max-bytes guard no-sync spool keep share no-diagnose",
    "diagnose": "json show-text weights trust attempt html export pdb timeout",
    "scan": "json column dtype output trust attempt",
    "explain": "json",
    "preflight": "json max-batches dir",
}
REPORT_KEYS = """
    schema verdict summary when time command cell notebook ended ended_detail fault samples cause
    suspects why nan_origin stage narrowed lasted checked not_checked what remedy warnings notes log
    kernel ops traceback_misleading agrees weights finite non_finite non_finite_since finite_until
    checkpoint same missing first_non_finite ranks host gpu last_step exception lost_a_peer role
    batches min max status world_size attempt attempts self_check agreed agreed_in_values differed
    scan_command rank step global_step resumed_from phase module path type op source function
    source_text value position bound allowed count size input token token_role all_masked evidence
    description batch_row dataset_index stream_position source_index name file line origin length
    padded_to offending text tokens id title why_now fixes remedies code price proof next_fault
    index uuid driver new_ecc_errors row_remap_failed xids
"""
EXPLAIN_KEYS = """
    schema is_device_assert ops traceback_misleading ranks ranks_from_launcher failure failure_line
    may_hide_assert kernel condition assert_lines other_kernels bound position blamed cpu_twin causes
    xids launcher capture_command in_notebook notes
"""
SCAN_KEYS = "schema column test rows count smallest largest not_checked note notes samples"
HIT_KEYS = "dataset_index split file file_row line offset position value count"
SAMPLE_KEYS = "batch_row dataset_index stream_position source_index name"


def absent(names, present):
    return [name for name in names.split() if name not in present]


def printed_json(*words):
    done = CliRunner().invoke(main, [*map(str, words), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_takes_its_arguments(call):
    path, _, arguments = call.partition("(")
    shown = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters
    actual = inspect.signature(eval(f"replay.{path}"))
    by_position = [name for name in shown if name.isupper()]
    by_name = [name for name in shown if not name.isupper()]
    actual.bind(*by_position, **dict.fromkeys(by_name))
    for name in by_name:
        assert actual.parameters[name].default == shown[name].default


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_flags(command):
    spellings = [name for option in main.commands[command].params for name in option.opts]
    assert absent(FLAGS[command], [name.removeprefix("--") for name in spellings]) == []


def test_the_errors():
    assert issubclass(replay.GuardError, RuntimeError)
    with pytest.raises(replay.ReplayError):
        replay.load(ROOT / "docs")


def test_the_keys_of_a_report():
    assert absent(REPORT_KEYS, keys_of(Report)) == []


def test_the_keys_of_an_explanation():
    assert absent(EXPLAIN_KEYS, printed_json("explain", LOG)) == []
    for result in (replay.explain(LOG), replay.logs.explain_bytes(LOG.read_bytes())):
        assert [key for key in EXPLAIN_KEYS.split()[1:] if not hasattr(result, key)] == []


def batches():
    rows = [{"input": torch.tensor([1, 9 if row == 5 else 2])} for row in range(8)]
    return torch.utils.data.DataLoader(rows, 2)


def test_the_tables_of_a_crash(record, folder, tmp_path):
    model = torch.nn.Embedding(9, 2)
    record(lambda: [model(**batch) for batch in batches()])
    crash = replay.load(folder)
    columns = "rank step global_step phase calls samples inputs bytes_left_out"
    assert absent(columns, crash.batches) == []
    assert absent(f"rank step global_step phase {SAMPLE_KEYS} culprit", crash.samples) == []
    assert absent(f"status fails first op module value bound {SAMPLE_KEYS}", crash.bisect()) == []

    check = crash.check()
    assert isinstance(check, replay.Check)
    assert check.passed is False and check.reason and hasattr(check, "not_judged")
    assert absent("op module value bound position source", check.fault) == []

    found = crash.scan(batches())
    assert absent(f"{SAMPLE_KEYS} batch position value count", found) == []
    assert absent("test count largest size_needed", found.attrs) == []

    data = tmp_path / "data.jsonl"
    data.write_text('{"input": [1, 2]}\n{"input": [3, 9]}\n')
    assert absent(HIT_KEYS, crash.scan(data)) == []
    assert absent(SCAN_KEYS, printed_json("scan", folder, data)) == []


def test_the_keys_of_a_preflight():
    result = replay.preflight(torch.nn.Embedding(9, 2), batches())
    assert isinstance(result.first, replay.Diagnosis)
    found = result.to_dict()
    keys = "schema verdict summary first samples faults loaders checked not_checked world_size"
    assert absent(keys, found) == []
    assert absent(f"{SAMPLE_KEYS} loader rank step phase op module", found["samples"][0]) == []
    keys = "op module source description allowed lowest highest batches unattributed"
    assert absent(keys, found["faults"][0]) == []
    assert (
        absent("name phase batches samples total ran failing complete", found["loaders"][0]) == []
    )
