"""However a log was saved, it gives the answer of the plain one."""

import bz2
import csv
import html
import io
import json
import random
import struct
import tarfile

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.traceback import Traceback
from xopen import xopen

from replay.cli import main
from replay.errors import ReplayError
from replay.logs import explain_bytes, explain_paths, explain_stream, exports, source
from tests.logs.pieces import ASSERT, ERROR, LOST_PEER, SITE, assert_line, explain, stack, traceback
from tests.support import SAMPLE

PLAIN = ASSERT + stack(
    ("train.py", "<module>", 'out = model(batch["ids"], mask)'),
    ("net.py", "forward", "x = self.embed_tokens(ids) * scale.item()\n    ^^^^^^^^^^^^^^^^^^^^^^"),
    (f"{SITE}/torch/nn/functional.py", "embedding", "return torch.embedding(weight, input)"),
)
LINES = PLAIN.splitlines()
TIMED = [(1709287200000 + at, line) for at, line in enumerate(LINES)]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def json_lines(records, prefix=""):
    return "".join(f"{prefix}{json.dumps(record)}\n" for record in records)


EVENTS = {
    "events": [{"timestamp": time, "message": line, "ingestionTime": time} for time, line in TIMED],
    "next": "f/1",
}
EXPORTS = {
    "csv": table([("timestamp", "message"), *TIMED]),
    "csv, newest first": table([("@timestamp", "@message"), *TIMED[::-1]]),
    "csv with a title and semicolons": "Job 12\n\n"
    + table([("Date", "Message"), *TIMED], delimiter=";"),
    "csv without a header": table(TIMED),
    "csv with unknown columns": table(
        [("when", "what", "stream"), *((*row, "a/b") for row in TIMED)]
    ),
    "csv with one record": table([("time", "log", "host"), (1, PLAIN, "n1")]),
    "tsv": table([("time", "message"), *TIMED], delimiter="\t"),
    "json": json.dumps(EVENTS, indent=4),
    "json on one line": json.dumps(EVENTS),
    "json, cut short": json.dumps(EVENTS, indent=4)[:-30],
    "json, one page after another": json.dumps(EVENTS, indent=2) + '\n{\n  "events": []\n}\n',
    "json array, a record a line": "["
    + "\n,".join(json.dumps({"data": f"{line}\n"}) for line in LINES)
    + "\n]",
    "json array in a Markdown fence": f"```json\n{json.dumps(EVENTS['events'])}\n```",
    "json array of lines": json.dumps(LINES),
    "json pairs, newest first": json.dumps(
        {"result": [{"values": [[str(time), line] for time, line in TIMED[::-1]]}]}
    ),
    "json fields and values": json.dumps(
        [
            [{"field": "@message", "value": line}, {"field": "@ptr", "value": "Cl8KJg"}]
            for line in LINES
        ]
    ),
    "json lines": json_lines({"labels": {"pod": "train-0"}, "line": line} for line in LINES),
    "json lines, newest first": json_lines(
        {"line": line, "ts": time} for time, line in TIMED[::-1]
    ),
    "json lines with unknown keys": json_lines(
        {"src": "a long name of a source", "evt": {"w": line}} for line in LINES
    ),
    "json lines with trailing commas": json_lines({"log": line} for line in LINES).replace(
        "}\n", ",},\n"
    ),
    "json lines after a prefix": json_lines(
        ({"log": line} for line in LINES), "2026-03-01T10:00:00Z "
    ),
    "json with one record": json_lines([{"level": "ERROR", "fields": {"message": PLAIN}}]),
    "json settings, then text": json.dumps({"lr": 0.1, "data": "a.txt"}, indent=2) + "\n" + PLAIN,
    "a table of metrics, then text": "step,loss,text\n1,0.5,a\n" + PLAIN,
    "logfmt": "".join(f"ts={time} level=error msg={json.dumps(line)}\n" for time, line in TIMED),
    "html": "<pre>"
    + "".join(f'<span class="l">{html.escape(line)}</span><br>' for line in LINES)
    + "</pre>",
    "zeros in front": "\0" * 100_000 + PLAIN,
    "repeated by Ray": "".join(f"{line} [repeated 3x across cluster]\n" for line in LINES),
}


@pytest.mark.parametrize("form", EXPORTS)
def test_exports(form):
    assert explain_stream(io.BytesIO(EXPORTS[form].encode())) == explain(PLAIN)


def test_the_plain_log_is_understood():
    result = explain(PLAIN)
    assert (result.blamed.file, result.traceback_misleading, result.blamed.inside.line) == (
        "net.py",
        False,
        11,
    )


@pytest.mark.parametrize("form", ["json", "json array, a record a line"])
def test_a_document_past_the_limit_is_read_by_line_and_says_so(form, monkeypatch):
    monkeypatch.setattr(exports, "LONGEST_DOCUMENT", 100)
    result = explain(EXPORTS[form])
    assert result.blamed == explain(PLAIN).blamed
    assert "line by line" in result.notes[0]


def test_records_keep_their_writers_apart():
    other = traceback("dist.barrier()", LOST_PEER).splitlines()
    records = []
    for at, line in enumerate(LINES):
        records += [
            {"rank": 5, "msg": line},
            *({"rank": 0, "msg": text} for text in other[at - 2 : at - 1]),
        ]
    result = explain(json_lines(records))
    assert (result.ranks, result.blamed) == ([5], explain(PLAIN).blamed)


def test_a_failure_in_any_field_counts():
    assert (
        explain(json.dumps({"state": {"reason": "OOMKilled"}}, indent=1)).failure == "out-of-memory"
    )


@pytest.mark.parametrize("format", ["gz", "bz2", "xz", "zst"])
def test_compression_at_its_lowest_level(tmp_path, format):
    with xopen(tmp_path / "log", "wb", compresslevel=1, threads=0, format=format) as file:
        file.write(PLAIN.encode())
    assert explain_paths([tmp_path / "log"]) == explain(PLAIN)


PREFIXES = [
    "Mar  1 10:00:{n:02} gpu-07 python[4242]: ",
    "[Fri Mar 01 10:00:{n:02}.12 2026] [wsgi:warn] [client 10.0.0.{n}:51] ",
    "2026-03-01T10:00:{n:02},605 [INFO ] W-9000-model_1.0-stdout MODEL_LOG - ",
    "2026-03-01 10:00:{n:02} | {level} | stderr | ",
    "{n}.5s\t{n}\t",
    "{level}:trainer:",
    "wandb: {level} ",
    "[segmenter_node-13] ",
    "E0301 10:00:{n:02}.120000 7310 torch/distributed/elastic/api.py:732] ",
    "build\tRun tests\t2026-03-01T10:00:{n:02}.7961083Z ",
    "#12 {n}.41 ",
    "> ",
    "    | ",
    "*** ",
    "训练 ",
    "app ",
]


def prefixed(prefix, lines):
    levels = ["INFO", "ERROR"] if "|" in prefix or ":trainer" in prefix else ["ERROR"]
    return [
        prefix.format(n=n, level=levels[n % len(levels)]) + line for n, line in enumerate(lines, 5)
    ]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_prefixes_that_are_in_no_list(prefix):
    result, plain = explain("\n".join(prefixed(prefix, LINES))), explain(PLAIN)
    assert (result.blamed, result.causes, result.ranks) == (plain.blamed, plain.causes, None)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["job", "{n}", "x{n}f", "[", "]", "|", " ", "-", "/", "@", "<", "="]),
        max_size=12,
    ),
    st.sampled_from(["", "[rank3]: "]),
)
def test_any_prefix(parts, rank):
    result = explain(
        "\n".join(prefixed("at " + " ".join(parts).replace("<", "<-") + " " + rank, LINES))
    )
    assert (result.blamed, result.ranks) == (explain(PLAIN).blamed, [3] if rank else None)


@pytest.mark.parametrize(
    ("prefix", "ranks"),
    [
        ("Mar 01 10:00:{n:02} box python[41#]: ", None),
        ("{n}.2s worker-#: ", None),
        ("10:00:{n:02} - rank # - ", [2]),
    ],
)
def test_writers_are_told_apart_by_a_learned_prefix(prefix, ranks):
    ours = prefixed(prefix.replace("#", "2"), LINES[1:])
    theirs = prefixed(
        prefix.replace("#", "1"),
        stack(*[("a.py", "f", "wait()")] * 3, error=LOST_PEER).splitlines(),
    )
    result = explain(
        ASSERT + "".join(f"{one}\n{other}\n" for one, other in zip(ours, [*theirs, ""]))
    )
    assert (result.blamed, result.ranks) == (explain(PLAIN).blamed, ranks)


def test_another_writers_line_is_not_taken_for_source():
    interrupted = PLAIN.replace("in forward\n", "in forward\nstep 12 done\n")
    assert explain(interrupted).blamed == explain(PLAIN).blamed


def test_a_tar_of_logs():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("job.log")
        member.size = len(PLAIN)
        tar.addfile(member, io.BytesIO(PLAIN.encode()))
    assert explain_stream(io.BytesIO(archive.getvalue())).blamed == explain(PLAIN).blamed


MODEL = """\
def forward(table, ids):
    try:
        hidden = table.embedding(ids)
    except KeyError:
        hidden = None
"""


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    """Returns the model's path, and a function that has rich draw its traceback."""
    path = tmp_path_factory.mktemp("rich") / "a_folder_with_a_rather_long_name" / "modeling_net.py"
    path.parent.mkdir()
    path.write_text("\n" * 1200 + MODEL)
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)

    class Table:
        def embedding(self, ids):
            raise RuntimeError(ERROR.partition(": ")[2])

    try:
        scope["forward"](Table(), [1, 2])
    except RuntimeError as error:
        caught = error

    def drawn(width, encoding="utf-8", **options):
        screen = io.TextIOWrapper(io.BytesIO(), encoding)
        panel = Traceback.from_exception(
            RuntimeError, caught, caught.__traceback__.tb_next, width=width, **options
        )
        Console(
            file=screen, width=width, color_system=None, legacy_windows=encoding == "ascii"
        ).print(panel)
        screen.seek(0)
        return ASSERT + screen.read()

    return str(path), drawn


def place_in(text):
    result = explain(text)
    return result.blamed.file, result.blamed.line, result.blamed.source, result.traceback_misleading


def the_lookup(path):
    return path, 1203, "hidden = table.embedding(ids)", False


def test_rich_wraps_the_path_anywhere(draw):
    path, drawn = draw
    for width in range(len(path) - 2, len(path) + 22, 2):
        assert place_in(drawn(width)) == the_lookup(path), width


GARBLINGS = {
    **{
        encoding: lambda text, encoding=encoding: text.encode().decode(encoding, "replace")
        for encoding in (
            "utf-8",
            "cp1252",
            "latin-1",
            "cp437",
            "cp1251",
            "mac-roman",
            "gbk",
            "shift-jis",
            "ascii",
        )
    },
    "question marks": lambda text: text.encode("ascii", "replace").decode(),
    "escapes": lambda text: text.encode("ascii", "backslashreplace").decode(),
    "spaces collapsed": lambda text: "\n".join(
        " ".join(line.split()) for line in text.splitlines()
    ),
    "behind a rank": lambda text: "\n".join(f"[rank1]: {line}" for line in text.splitlines()),
    "behind an unknown prefix": lambda text: "\n".join(prefixed(PREFIXES[0], text.splitlines())),
}


@pytest.mark.parametrize("garbling", GARBLINGS)
def test_rich_with_garbled_boxes(draw, garbling):
    path, drawn = draw
    assert place_in(GARBLINGS[garbling](drawn(60))) == the_lookup(path)


def test_rich_in_ascii_without_boxes_and_with_locals(draw):
    path, drawn = draw
    assert place_in(drawn(60, "ascii")) == the_lookup(path)
    assert place_in(drawn(250).encode("ascii", "ignore").decode()) == the_lookup(path)
    assert (
        place_in(drawn(60, show_locals=True))
        == place_in(drawn(250, show_locals=True))
        == the_lookup(path)
    )


PYTEST = f"""\
    def test_step():
>       loss = step(batch)

tests/test_net.py:8: 
_ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _
{SITE}/torch/nn/modules/module.py:1736: in _wrapped_call_impl
    return self._call_impl(*args, **kwargs)
_ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _

    def forward(self, ids):
>       return hidden.sum().item()
E       {ERROR}

net.py:9: RuntimeError
"""  # noqa: W291
TORCHSCRIPT = traceback(
    "model(ids)", "RuntimeError: The following operation failed in the TorchScript interpreter."
) + (
    'Traceback of TorchScript (most recent call last):\n  File "net.py", line 9, in forward\n'
    "    hidden = hidden * 2\n    return hidden.sum().item()\n           ~~~~~~~~~~ <--- "
    f"HERE\n{ERROR}\n"
)
FRAME = '  File "net.py", line 9, in forward\n    return hidden.sum().item()\n'


@pytest.mark.parametrize(
    "log",
    [
        PYTEST + ASSERT,
        f"{ASSERT}{FRAME}**{ERROR}**",
        f"{ASSERT}{FRAME} 12%|#  | 3/25 [00:01<00:09]{ERROR}",
        ASSERT + "Traceback (most recent call last):\n" + FRAME.replace("net.", "ne\nt.") + ERROR,
        "".join(
            f"10:00:01\t{line}\tstream/i-0cb5\n" for line in (ASSERT + FRAME + ERROR).splitlines()
        ),
        f"{ASSERT}File net.py:9, in f()\n----> 9 return hidden.sum().item()\n     10 except "
        f"KeyError:\n\n{ERROR}",
        ASSERT + TORCHSCRIPT,
        f"{ASSERT}{FRAME}RuntimeError: \nCUDA error: "
        "device-side assert triggered (copy at Copy.cu:178)\n",
        f"{ASSERT}{FRAME}RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED\n",
        f"{ASSERT}{FRAME}RuntimeError: GET was unable to find an engine to execute this "
        "computation\n",
        f"{ASSERT}The node failed:\n\nCUDA error: device-side assert triggered\n\n{FRAME}",
        ASSERT + FRAME.replace('"net.py"', "\u201cnet.py\u201d") + ERROR,
        f"{ASSERT}File [net.py:9](http://localhost:8888/lab/tree/net.py#line=8), "
        "in Net.forward(self, ids)\n"
        "---> [9](file:///C:/Program%20Files%20(x86)/net.py:9) return "
        f"hidden.sum().item()\n{ERROR}",
    ],
)
def test_other_ways_to_print_a_traceback(log):
    assert place_in(log) == ("net.py", 9, "return hidden.sum().item()", True)


def test_a_paste_of_the_last_two_lines():
    assert place_in(f"{ASSERT}x = torch.embedding(weight, ids)\n{ERROR}")[2:] == (
        "x = torch.embedding(weight, ids)",
        False,
    )
    assert explain(f"{ASSERT}loss: tensor(0.3)\n{ERROR}").blamed is None


def test_a_paste_that_starts_inside_richs_panel():
    log = (
        f"{ASSERT}│ 10 in embedding │\n│ ❱ 2210 │   return torch.embedding(weight, ids) "
        f"│\n╰────╯\n{ERROR}"
    )
    assert place_in(log) == ("", 2210, "return torch.embedding(weight, ids)", False)


def test_a_traceback_that_is_cut_is_shown_and_not_judged():
    result = explain(f"{ASSERT}Traceback (most recent call last):\n{FRAME}")
    assert (result.blamed.file, result.traceback_misleading) == ("net.py", None)
    assert "stops before its exception" in result.notes[0]


NOISE = random.Random(0).randbytes(50_000)
BINARIES = {
    "noise": NOISE,
    "compressed noise": bz2.compress(NOISE),
    "zeros": bytes(50_000),
    "floats": struct.pack("<999f", *(at / 7 for at in range(1, 1000))),
    "token ids": struct.pack("<999H", *range(0, 49950, 50)),
    "long integers": struct.pack("<999q", *range(1, 1000)),
    "safetensors": next(SAMPLE.rglob("rank.safetensors")).read_bytes(),
    "a program": b"\x7fELF" + ERROR.encode(),
}


@pytest.mark.parametrize("name", BINARIES)
def test_binary_input_is_refused(name):
    done = CliRunner().invoke(main, ["explain", "-"], input=BINARIES[name])
    assert done.exit_code == 2
    assert done.output.count("\n") == 1 and "not a log" in done.output


@pytest.mark.parametrize("name", BINARIES)
def test_a_job_may_print_anything_before_it_asserts(name):
    assert explain_bytes(
        BINARIES[name].replace(b"BZh", b"bzh") + b"\n" + PLAIN.encode()
    ).is_device_assert


@pytest.mark.parametrize("encoding", ["gbk", "cp1251", "utf-16"])
def test_text_in_another_language_is_not_binary(encoding):
    log = "Загрузка данных завершена, шаг 12\n" * 900 + PLAIN
    assert explain_stream(io.BytesIO(log.encode(encoding))) == explain(PLAIN)


def write(folder, logs):
    for name, content in logs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_stdout_and_stderr_in_two_files(tmp_path):
    write(tmp_path, {"job.out": ASSERT, "job.err": traceback(), "empty.err": ""})
    done = CliRunner().invoke(main, ["explain", *map(str, sorted(tmp_path.iterdir())), "--json"])
    result = json.loads(done.stdout)
    assert (result["ops"][0], result["traceback_misleading"]) == ("embedding", True)
    assert "Read 2 files" in result["notes"][0] and "empty.err" in result["notes"][0]


@pytest.mark.parametrize(
    "name",
    ["run/attempt_0/{}/stderr.log", "train_rank{}.log", "1/rank.0{}/stderr", "77_{}_log.err"],
)
def test_a_folder_with_a_log_for_each_rank(tmp_path, name):
    timeout = "[Rank 0] Watchdog caught collective operation timeout"
    write(
        tmp_path,
        {
            name.format(0): timeout,
            name.format(1): PLAIN,
            name.format(2): "ok",
            name.format(3): ASSERT,
        },
    )
    write(
        tmp_path,
        {
            "notes.md": assert_line("Loss.cu:1: k", "t < n_classes"),
            "weights": NOISE,
            ".git/x": ERROR,
        },
    )
    result = explain_paths([tmp_path, tmp_path / name.format(1)])
    assert (result.ranks, result.assert_lines, result.blamed) == ([1, 3], 2, explain(PLAIN).blamed)
    assert name.format(1) in result.notes[0]


def test_between_files_an_exception_is_the_cause_of_a_timeout(tmp_path):
    timeout = "Watchdog caught collective operation timeout"
    write(tmp_path, {"rank0.log": timeout, "rank1.log": traceback(error="KeyError: 'a'")})
    result = explain_paths([tmp_path])
    assert (result.failure, result.ranks) == ("exception", [1])


def test_paths_that_hold_no_log(tmp_path, monkeypatch):
    write(tmp_path, {"a.log": PLAIN, "b.log": PLAIN})
    with pytest.raises(ReplayError, match=r"no text log in .*replay diagnose"):
        explain_paths([SAMPLE])
    with pytest.raises(ReplayError, match=r"missing\.log: No such file"):
        explain_paths([tmp_path / "a.log", tmp_path / "missing.log"])
    monkeypatch.setattr(source, "MOST_FILES", 1)
    with pytest.raises(ReplayError, match="more than 1"):
        explain_paths([tmp_path])
