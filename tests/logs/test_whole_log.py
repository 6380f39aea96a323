"""Evidence from all of a log, in whatever order and with whatever numbering it was saved."""

import csv
import io
import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

import replay
from replay.cli import main
from replay.cuda.usual_causes import LENGTH
from tests.logs.pieces import (
    ASSERT,
    ERROR,
    INDEX_ASSERT,
    SITE,
    assert_line,
    explain,
    stack,
    traceback,
)

SAMPLES = [
    path.read_text(encoding="utf-8")
    for path in sorted((Path(__file__).parent / "samples").glob("*.log"))
]
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"
CLEANUP = stack(("fit.py", "teardown", "model.cpu()"))
PANEL = [
    "│ /srv/costs.py:44 in │",
    "│ spread │",
    "│ │",
    "│   43 │   flat = masks.flatten() │",
    "│ ❱ 44 │   picked = torch.index_select(costs, 0, flat) │",
    "│   45 │   return picked │",
    "╰──────────╯",
]


def answer(log):
    found = explain(log)
    return (
        found.failure,
        found.ops,
        found.traceback_misleading,
        found.ranks,
        found.blamed,
        found.causes,
        found.position,
    )


def as_csv(lines, time):
    table = io.StringIO()
    csv.writer(table).writerows(
        [("time", "message"), *[(time(n), line) for n, line in enumerate(lines)][::-1]]
    )
    return table.getvalue()


def as_json_lines(lines, time):
    return "".join(
        json.dumps({"ts": time(n), "log": line}) + "\n" for n, line in list(enumerate(lines))[::-1]
    )


FORMS = {
    "tac": lambda lines: "\n".join(lines[::-1]),
    "one time for all": lambda lines: as_csv(lines, lambda n: "2026-03-02 10:00:00"),
    "a viewer's own times": lambda lines: as_json_lines(
        lines, lambda n: f"Mar 2, 2026 @ 10:00:00.{n:03}"
    ),
    "coarse times": lambda lines: as_json_lines(lines, lambda n: 1772445600 + n // 4),
    "grep -n": lambda lines: "\n".join(f"{n}:{line}" for n, line in enumerate(lines, 95)),
    "grep -n -C": lambda lines: "--\n".join(
        "".join(f"{n}{':' if 'Error' in line else '-'}{line}\n" for n, line in part)
        for part in ([(1, "start")], enumerate(lines, 95))
    ),
    "grep -rn -C": lambda lines: "".join(
        "logs/slurm-12-a.out{0}{1}{0}{2}\n".format(":" if "Error" in line else "-", n, line)
        for n, line in enumerate(lines, 1)
    ),
    "cat -n": lambda lines: "".join(f"{n:6}\t{line}\n" for n, line in enumerate(lines, 1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_newest_first_and_numbered_logs_give_the_plain_answer(form):
    for log in SAMPLES:
        if "Traceback" in log and log.count("\n") > 2:
            assert answer(FORMS[form](log.rstrip("\n").split("\n"))) == answer(log), log[:200]


@pytest.mark.parametrize(
    "save", [as_csv, as_json_lines, lambda lines, time: "\n".join(lines[::-1])]
)
def test_a_long_export_is_turned_round_as_a_whole(save):
    log = (
        ASSERT + traceback("x = self.wte(ids)") + "step done, and a good many more words\n" * 25_000
    )
    log += INDEX_ASSERT + traceback()
    assert answer(save(log.splitlines(), lambda n: 1772445600 + n)) == answer(log)


def test_task_labels_and_times_are_no_line_numbers():
    assert explain(f"1: {ASSERT}3: {ASSERT}").ranks == [1, 3]
    assert (
        explain(
            "".join(f"10:02:1{n} {line}\n" for n, line in enumerate(traceback().splitlines()))
        ).blamed.line
        == 9
    )


@pytest.mark.parametrize("prefix", ["", "[rank1]: ", "box7 job[12]: "])
@pytest.mark.parametrize(
    "top",
    [
        PANEL,
        [row.replace("│", "โ").replace("❱", "โฑ") for row in PANEL],
        PANEL[3:],
        [row.replace("│", "โ").replace("❱", "โฑ") for row in PANEL[3:]],
        ["    picked = torch.index_select(costs, 0, flat).cpu()", "             " + "^" * 34],
    ],
)
def test_a_traceback_without_its_top_counts_before_the_one_chained_to_it(top, prefix):
    if prefix.startswith("box") and ".py" not in top[0]:
        prefix = "2026-03-02T10:00:00Z "  # only a frame's header can teach an unknown prefix
    log = ASSERT + "\n".join([*top, ERROR]) + CHAIN + CLEANUP
    found = explain("".join(prefix + line for line in log.splitlines(True)))
    assert (found.ops[0], found.traceback_misleading) == ("index_select", False)
    assert found.blamed.source.startswith("picked = ")


def test_a_chained_traceback_never_stands_in_for_the_first():
    found = explain(ASSERT + ERROR + CHAIN + CLEANUP + CHAIN + CLEANUP)
    assert found.blamed is None and "first traceback is cut off" in found.notes[0]
    found = explain(
        traceback(error="KeyError: 'text'") + CHAIN + traceback(error="OSError: closed")
    )
    assert found.failure_line == "KeyError: 'text'"


@pytest.mark.parametrize(
    ("function", "grows"),
    [
        ("_generate", True),
        ("generate_reply", True),
        ("greedy_decode", True),
        ("generate_anchors", False),
    ],
)
def test_generation_in_the_users_own_function_suggests_length(function, grows):
    found = explain(stack(("agent.py", function, "x = step(x).item()")))
    assert (found.causes[0].id == "sequence-too-long") == grows


@pytest.mark.parametrize(
    ("before", "name"),
    [
        ("{'loss': 0.5, 'kl': 0.1}\n{'loss': 0.4, 'kl': nan}\n", "kl"),
        (" 3%|█ | 3/100 [00:01<00:30, train/loss=nan]\n", "train/loss"),
        ("iter 9: loss nan, time 3ms\n", "loss"),
        ('{"step": 3, "grad_norm": NaN}\n', "grad_norm"),
        ("{'grad_norm': nan}\n{'grad_norm': 1.5}\n", None),
        ("Booster(missing=nan)\nmodel: nano\ntask: finance\n", None),
    ],
)
def test_a_metric_that_turned_nan_and_stayed_so_is_evidence(before, name):
    first = explain(before + traceback()).causes[0]
    assert (first.id == "non-finite-values") == (name is not None)
    assert name is None or f"shows {name} as NaN" in first.evidence
    assert explain(traceback() + before).causes[0].id != "non-finite-values"


def test_an_inference_server_has_no_labels_unless_a_trainer_runs_it():
    engine = (
        f"{SITE}/vllm/v1/worker/gpu_model_runner.py",
        "execute_model",
        "ids = sampled.tolist()",
    )
    assert not [cause for cause in explain(stack(engine)).causes if "label" in cause.id]
    trainer = (
        f"{SITE}/trl/trainer/grpo_trainer.py",
        "training_step",
        "out = self.llm.chat(prompts)",
    )
    assert [cause for cause in explain(stack(trainer, engine)).causes if "label" in cause.id]
    at_the_loss = assert_line(
        "Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d", "t >= 0 && t < n_classes"
    )
    assert explain(at_the_loss + stack(engine)).causes[0].id == "label-outside-classes"


@pytest.mark.parametrize(
    ("name", "longest"), [("Roberta", 512), ("Bert", 514), ("MPNet", 512), ("GPT2", 514)]
)
def test_the_length_check_fails_exactly_where_the_model_does(name, longest):
    sizes = {
        "hidden_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 514,
    }
    model = getattr(transformers, f"{name}Model")(
        getattr(transformers, f"{name}Config")(vocab_size=8, **sizes)
    )
    fits, too_long = (torch.full((1, length), 5) for length in (longest, longest + 1))
    model(fits)
    exec(LENGTH.check, {"model": model, "max_new_tokens": 0, "input_ids": fits})
    with pytest.raises((IndexError, RuntimeError)):
        model(too_long)
    with pytest.raises(AssertionError):
        exec(LENGTH.check, {"model": model, "max_new_tokens": 0, "input_ids": too_long})


SECRET = "Zq81xLm4Tt09bbKe77"


@pytest.mark.parametrize(
    "log",
    [
        f"+ HF_TOKEN={SECRET} python train.py --api-key {SECRET} --lr 3\n" + ASSERT + traceback(),
        f"+ python train.py --data https://me:{SECRET}@host/x\n" + ASSERT + traceback(),
        ASSERT + traceback(f'model = load("m", token="{SECRET}").cuda()'),
        traceback(error=f"ConnectionError: GET https://host/m?access_token={SECRET} failed"),
        traceback(error=f"ValueError: bad headers {{'Authorization': 'Bearer {SECRET}'}}"),
        f"export WANDB_API_KEY={SECRET}\n" + traceback(error=f"ValueError: {SECRET} was refused"),
        f"{'word ' * 100}password: {SECRET} {'x' * 175} CUDA error: "
        f"device-side assert triggered {'y' * 400}",
    ],
)
def test_no_secret_is_reprinted(log):
    found = replay.explain(log.encode())
    shown = [
        CliRunner().invoke(main, ["explain", "-", *flags], input=log).output
        for flags in ([], ["--json"])
    ]
    assert found.failure and not any(
        SECRET[-8:] in text for text in (*shown, repr(found), found._repr_html_())
    )
    if "--lr" in log:
        assert shlex.split(found.capture_command)[-4:] == ["--api-key", "<redacted>", "--lr", "3"]
        assert "'<redacted>'" in found.capture_command
