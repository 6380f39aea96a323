"""What is made of a log once it is read: the line, the causes, the ranks and the command."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import replay
from replay.cli import main
from replay.cuda import usual_causes
from replay.cuda.kernels import KERNELS
from replay.cuda.usual_causes import UsualCause
from tests.logs.pieces import (
    ASSERT,
    ERROR,
    INDEX_ASSERT,
    SITE,
    assert_line,
    explain,
    stack,
    torchrun_summary,
    traceback,
)

SCRIPT = ("train.py", "<module>", "trainer.train()")
MODELING = f"{SITE}/transformers/models/net/modeling_net.py"
CALL = (f"{SITE}/torch/nn/modules/module.py", "_call_impl", "return forward_call(*args, **kwargs)")
LOOKUP = (f"{SITE}/torch/nn/functional.py", "embedding", "return torch.embedding(weight, input)")
INNOCENT = (MODELING, "forward", "if mask.all():")
GENERATE = (f"{SITE}/transformers/generation/utils.py", "generate", "result = self._sample(")
EVALUATE = (f"{SITE}/transformers/trainer.py", "evaluate", "output = eval_loop(")
TOKEN, LENGTH, TYPE = "token-outside-vocab", "sequence-too-long", "token-type-outside-range"
LABEL, INDEX, HARDWARE = "label-outside-classes", "index-outside-range", "faulty-hardware"
TWIN = "IndexError: index out of range in self"
BLOCKING = f"{ERROR}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


def through(table, error=ERROR):
    return stack(SCRIPT, (MODELING, "forward", f"x = self.{table}(ids)"), CALL, LOOKUP, error=error)


def causes(log):
    return [cause.id for cause in explain(log).causes]


def shown(log):
    return " ".join(CliRunner().invoke(main, ["explain", "-"], input=log).output.split())


def test_the_models_line_is_shown_with_the_users_and_torchs():
    blamed = explain(ASSERT + through("embed_tokens")).blamed
    assert (blamed.file, blamed.line, blamed.function) == (MODELING, 10, "forward")
    assert (blamed.user.file, blamed.inside.function, blamed.callers) == (
        "train.py",
        "embedding",
        [blamed.user],
    )
    assert (
        "modeling_net.py:10, in forward x = self.embed_tokens(ids) called from train.py:9"
        in shown(through("embed_tokens"))
    )


@pytest.mark.parametrize(
    "file",
    [
        r"C:\Users\a\miniconda3\envs\b\Lib\site-packages\torch\nn\functional.py",
        "/src/pytorch/torch/nn/modules/linear.py",
        f"{SITE}/deepspeed/runtime/zero/stage3.py",
        f"{SITE}/accelerate/hooks.py",
        f"{SITE}/transformers/trainer.py",
        "/usr/lib/python3.11/contextlib.py",
        "/tmp/torchinductor_a/xy/cxy.py",
        "<eval_with_key>.3",
    ],
)
def test_plumbing_is_passed_over(file):
    mine = "/envs/torch/lib/python3.11/site-packages/torchy/net.py"
    assert (
        explain(
            stack(SCRIPT, (mine, "forward", "y = self.fc(x)"), (file, "f", "run(x)"))
        ).blamed.file
        == mine
    )


def test_a_traceback_of_torchs_frames_alone_shows_the_innermost():
    assert explain(stack(CALL, LOOKUP)).blamed.function == "embedding"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (ASSERT + stack(SCRIPT, INNOCENT), [TOKEN, LENGTH, TYPE, INDEX]),
        (ASSERT + through("embed_tokens"), [TOKEN, INDEX]),
        (
            ASSERT + stack(GENERATE).replace(ERROR, through("embed_tokens").partition("\n")[2]),
            [TOKEN, INDEX],
        ),
        (ASSERT + through("wpe"), [LENGTH, TOKEN, TYPE, INDEX]),
        (ASSERT + through("wpe", BLOCKING), [LENGTH]),
        (ASSERT + through("token_type_embeddings"), [TYPE, TOKEN, LENGTH, INDEX]),
        (ASSERT + through("wte(ids) + self.wpe"), [TOKEN, LENGTH, TYPE, INDEX]),
        (ASSERT + stack(SCRIPT, GENERATE, INNOCENT), [LENGTH, TOKEN, TYPE, INDEX]),
        (ASSERT + stack(SCRIPT, EVALUATE, INNOCENT), [LENGTH, TOKEN, TYPE, INDEX]),
        (
            ASSERT + stack(GENERATE, (MODELING, "forward", "self.rotary_emb(x)"), INNOCENT),
            [TOKEN, LENGTH, TYPE, INDEX],
        ),
        (
            "Token indices sequence length is longer than the specified maximum sequence "
            "length (9 > 8)\n" + ASSERT,
            [LENGTH, TOKEN, TYPE, INDEX],
        ),
        (
            assert_line("Loss.cu:1: nll_loss_forward", "t < n_classes") + stack(EVALUATE, INNOCENT),
            [LABEL],
        ),
    ],
)
def test_frames_rank_the_causes(log, expected):
    assert causes(log) == [*expected, HARDWARE]


def test_a_cause_that_was_moved_or_ruled_out_says_why():
    assert "generate" in explain(ASSERT + stack(GENERATE, INNOCENT)).causes[0].evidence
    assert "rules out positions" in explain(ASSERT + through("embed_tokens")).notes[0]


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (ERROR, LABEL),
        (traceback("loss.backward()"), LABEL),
        (stack(SCRIPT, INNOCENT), TOKEN),
        (stack(SCRIPT, GENERATE, INNOCENT), LENGTH),
        (
            stack(GENERATE, (MODELING, "_sample", "ids = torch.multinomial(probs, 1)")),
            "non-finite-values",
        ),
        (traceback("picked = logits.gather(1, labels)"), INDEX),
        (
            traceback("y = self.fc(x)", "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"),
            LABEL,
        ),
    ],
)
def test_likely_causes_without_an_assert_line(log, first):
    found = causes(log)
    assert (explain(log).ops, found[0], found[-1]) == ([], first, HARDWARE)
    assert {TOKEN, LENGTH, LABEL} <= set(found)


def test_torchs_missing_advice_shows_that_launches_were_blocking():
    result = explain(through("embed_tokens", BLOCKING))
    assert (result.traceback_misleading, [cause.id for cause in result.causes]) == (
        False,
        [TOKEN, HARDWARE],
    )
    advised = BLOCKING.replace("\n", "\nCUDA kernel errors might be asynchronously reported\n")
    assert explain(through("embed_tokens", advised)).traceback_misleading is None


def test_a_zero_sum_is_a_cause_of_cumdist():
    line = assert_line(
        "MultinomialKernel.cu:112: binarySearchForMultinomial",
        "cumdist[size - 1] > static_cast<T>(0)",
    )
    assert "sum to zero" in explain(line).causes[0].summary


def test_faulty_hardware_is_the_last_cause_of_even_an_unknown_kernel():
    assert causes(assert_line("mine.cu:1: fused", "n > 0")) == ["failed-check", HARDWARE]
    assert all(kernel.causes for kernel in KERNELS)


def test_causes_read_as_their_json_does():
    result = explain(ASSERT)
    assert [dict(cause) for cause in result.causes] == json.loads(json.dumps(result.to_json()))[
        "causes"
    ]
    assert result.causes[0]["id"] == TOKEN


def with_gradient(value):
    model = torch.nn.Linear(1, 1)
    model.weight.grad = torch.full((1, 1), value)
    return model


t = torch.tensor
CONFIG = SimpleNamespace(
    config=SimpleNamespace(max_position_embeddings=4, type_vocab_size=1), named_modules=list
)
SCOPE = {
    "embedding": SimpleNamespace(num_embeddings=4), "model": CONFIG, "max_new_tokens": 1, "ignore_index": -100,
    "ignore_label": -100, "num_classes": 3, "tensor": torch.zeros(2, 4), "dim": 1, "source": torch.zeros(4),
    "data": range(8), "output_size": 3, "block_size": 4,
}  # fmt: skip
# The variable that a check is about, a value that passes, and one that has the fault.
CHECKED = {
    "TOKEN": ("input_ids", t([0, 3]), t([0, 4])),
    "LENGTH": ("input_ids", torch.zeros(1, 3), torch.zeros(1, 4)),
    "TOKEN_TYPE": ("token_type_ids", t([0]), t([1])),
    "LABEL": ("labels", t([2, -100]), t([3, -100])),
    "IGNORE_LABEL": ("index", t([0]), t([0, -100])),
    "INDEX": ("index", t([3]), t([4])),
    "NON_FINITE": ("probabilities", t([0.5]), t([torch.nan])),
    "PROBABILITY": ("probabilities", t([1.0]), t([1.1])),
    "NEGATIVE_WEIGHT": ("probabilities", t([2.0]), t([-0.1])),
    "ZERO_SUM": ("probabilities", t([[0.0, 1.0]]), t([[0.0, 1.0], [0.0, 0.0]])),
    "BINARY_TARGET": ("target", t([1.0]), t([255.0])),
    "PLACEHOLDERS": ("mask", t([[True], [False]]), t([[True], [True]])),
    "OFFSETS": ("offsets", t([0, 8]), t([4, 2])),
    "UNALIGNED_GROUP": ("offsets", t([4, 7]), t([3, 8])),
    "PART_OF_A_BLOCK": ("offsets", t([4, 8]), t([4, 7])),
    "NAN_IN_A_COLLECTIVE": ("model", with_gradient(torch.inf), with_gradient(torch.nan)),
    "REPEATS": ("repeats", t([1, 2]), t([2, 2])),
    "HUGE_LOGITS": ("logits", t([0.0]), t([0.0]).expand(2**31)),
}


def test_each_check_is_one_line_that_finds_its_fault():
    for name, cause in vars(usual_causes).items():
        if not isinstance(cause, UsualCause):
            continue
        assert cause.fix and cause.check and "\n" not in cause.check
        if cause.check.startswith("assert"):
            variable, good, bad = CHECKED[name]
            exec(cause.check, {**SCOPE, variable: good})
            with pytest.raises(AssertionError):
                exec(cause.check, {**SCOPE, variable: bad})


def test_the_view_gives_a_check_and_a_fix_for_each_cause():
    text = shown(ASSERT)
    assert text.count("Check:") == text.count("Fix: ") == len(explain(ASSERT).causes)


@pytest.mark.parametrize(
    ("before", "frame", "command"),
    [
        ("", INNOCENT[0], "python train.py"),
        ("", f"{SITE}/deepspeed/runtime/engine.py", "deepspeed train.py"),
        ("", f"{SITE}/torch/nn/parallel/distributed.py", "torchrun train.py"),
        (torchrun_summary((0, 1)), f"{SITE}/deepspeed/runtime/engine.py", "torchrun train.py"),
        (
            "The following values were not passed to `accelerate launch`\n",
            INNOCENT[0],
            "accelerate launch train.py",
        ),
        (
            "[runner.py:618:main] cmd = /bin/python -u -m deepspeed.launcher.launch "
            "--master_port=1 run.py --lr 1\n",
            INNOCENT[0],
            "deepspeed run.py",
        ),
        (
            "+ torchrun --nnodes 2 a.py\n",
            f"{SITE}/deepspeed/runtime/engine.py",
            "torchrun --nnodes 2 a.py",
        ),
    ],
)
def test_the_command_has_the_jobs_launcher(before, frame, command):
    log = before + stack(SCRIPT, (frame, "forward", "loss = self.module(x)"))
    assert explain(log).capture_command == f"replay capture -- {command}"


@pytest.mark.parametrize(
    "starter", ["lightning/pytorch/strategies/ddp.py", "torch/multiprocessing/spawn.py"]
)
def test_a_script_that_starts_its_own_ranks_needs_no_launcher(starter):
    log = stack(
        SCRIPT,
        (f"{SITE}/{starter}", "f", "f()"),
        (f"{SITE}/torch/nn/parallel/distributed.py", "f", "f()"),
    )
    assert explain(log).capture_command == "replay capture -- python train.py"


def test_under_srun_capture_goes_inside():
    assert "after srun" in explain(ASSERT + "srun: error: n1: task 0: Aborted").notes[0]


def logged(tag, lead="Scheduler hit an exception: "):
    return f"[2026-03-02 08:14:10 {tag}] {lead}{traceback()}"


@pytest.mark.parametrize(
    ("log", "ranks"),
    [
        (
            "[2026-03-02 08:14:09 TP0] Decode batch\n" + ASSERT + logged("TP2") + logged("TP5"),
            [2, 5],
        ),
        (logged("DP1 TP3 EP3"), [3]),
        (logged("TP1", "Exception in the worker:\n"), [1]),
        ("[2026-03-02 08:14:09 TP0] Decode batch\n" + traceback(), None),
        ("[2026-03-02 08:14:09 TP0] Decode batch " + ASSERT, None),
        (logged("TP1") + traceback(), [1]),
        (
            logged("PP1 TP4") + "[rank12]:[E] watchdog: CUDA error: device-side assert triggered",
            [12],
        ),
        (
            traceback(prefix="(VllmWorker rank=3 pid=71) ERROR 08-30 01:28:29 [executor.py:611] "),
            [3],
        ),
        (
            traceback(prefix="(VllmWorker TP1 pid=71) ")
            + traceback(prefix="(EngineCore_DP0 pid=60) "),
            [1],
        ),
        (traceback(prefix="(EngineCore_DP2 pid=60) "), [2]),
        (traceback(prefix="(VllmWorkerProcess pid=71) "), None),
        (traceback(prefix="[2026-03-02 08:14:09][ERROR][RANK 6] "), [6]),
        (traceback(prefix="[node_rank 1] "), None),
        ("[Rank 4] " + traceback(), [4]),
        (
            traceback() + "mpirun noticed that process rank 7 with PID 0 on node n4 exited on "
            "signal 6 (Aborted).",
            [7],
        ),
    ],
)
def test_ranks_as_servers_print_them(log, ranks):
    assert explain(log).ranks == ranks


def test_a_server_with_several_axes_is_quoted():
    assert "PP1 TP4" in explain(logged("PP1 TP4")).notes[0]


TABLE, ROW, SEVEN = torch.rand(4, 3), torch.rand(4), t([7])
FAULTS = [
    ("embedding", lambda: F.embedding(SEVEN, TABLE)),
    ("index_select", lambda: TABLE.index_select(0, SEVEN)),
    ("index_select", lambda: TABLE.index_select(1, SEVEN)),
    ("embedding_bag", lambda: F.embedding_bag(SEVEN, TABLE, t([0]))),
    ("embedding_bag", lambda: F.embedding_bag(SEVEN, TABLE, t([0]), mode="max")),
    ("index", lambda: TABLE[SEVEN]),
    ("index_put", lambda: TABLE.index_put((SEVEN,), t(1.0))),
    ("index_fill", lambda: TABLE.index_fill(0, SEVEN, 1)),
    ("index_copy", lambda: TABLE.index_copy(0, SEVEN, TABLE[:1])),
    ("index_add", lambda: TABLE.index_add(0, SEVEN, TABLE[:1])),
    ("take", lambda: ROW.take(SEVEN)),
    ("gather", lambda: ROW.gather(0, SEVEN)),
    ("scatter_add", lambda: ROW.scatter_add(0, SEVEN, ROW)),
    ("one_hot", lambda: F.one_hot(SEVEN, 3)),
    ("one_hot", lambda: F.one_hot(-SEVEN, 3)),
    ("masked_scatter", lambda: ROW.masked_scatter(ROW >= 0, ROW[:1])),
    ("nll_loss", lambda: F.cross_entropy(TABLE[:1], SEVEN)),
    ("multi_margin_loss", lambda: F.multi_margin_loss(TABLE[:1], SEVEN)),
    ("binary_cross_entropy", lambda: F.binary_cross_entropy(ROW + 2, ROW)),
    ("binary_cross_entropy", lambda: F.binary_cross_entropy(ROW, ROW + 2)),
    ("multinomial", lambda: torch.multinomial(ROW * torch.nan, 1)),
    ("multinomial", lambda: torch.multinomial(ROW * 0, 1)),
    ("multinomial", lambda: torch.multinomial(-ROW, 2, True)),
    ("bernoulli", lambda: torch.bernoulli(ROW + 2)),
    ("poisson", lambda: torch.poisson(-ROW)),
    ("repeat_interleave", lambda: ROW.repeat_interleave(t([1, 1, 1, 1]), output_size=9)),
    ("max_unpool2d", lambda: F.max_unpool2d(TABLE[None], torch.full((1, 4, 3), 999), 2)),
]


@pytest.mark.parametrize(("op", "fault"), FAULTS)
def test_the_cpu_twin_of_each_op_as_torch_raises_it(op, fault):
    with pytest.raises((IndexError, RuntimeError)) as raised:
        fault()
    result = replay.explain(raised.value)
    assert (result.is_device_assert, result.failure, result.ops) == (False, "exception", [])
    assert (result.cpu_twin.ops[0], result.blamed.file, result.traceback_misleading) == (
        op,
        __file__,
        False,
    )
    assert result.causes and HARDWARE not in [cause.id for cause in result.causes]


def test_a_twin_gives_its_numbers():
    result = explain(
        traceback(
            "x.gather(1, y)",
            "RuntimeError: index -100 is out of bounds for dimension 1 with size 9",
        )
    )
    assert (result.cpu_twin.value, result.cpu_twin.bound, result.causes[0].id) == (
        -100,
        9,
        "ignore-label-as-index",
    )
    assert (
        "at least 4 classes" in explain("IndexError: Target 3 is out of bounds.").causes[0].evidence
    )
    assert "ignore_index" in explain("Target 255 is out of bounds.").causes[0].evidence


def test_a_twins_frames_settle_the_table():
    assert causes(through("position_embeddings", TWIN)) == [LENGTH]
    assert shown(through("position_embeddings", TWIN)).startswith(
        "CPU TWIN OF A DEVICE-SIDE ASSERT: in embedding"
    )


@pytest.mark.parametrize("cuda_first", [True, False])
@pytest.mark.parametrize("line", [ASSERT, ""])
def test_a_twin_beside_the_cuda_log(line, cuda_first):
    runs = [line + traceback(), through("wpe", TWIN)]
    result = explain("".join(runs if cuda_first else runs[::-1]))
    assert (result.is_device_assert, result.traceback_misleading, bool(result.ops)) == (
        True,
        True,
        bool(line),
    )
    assert (result.blamed.file, result.cpu_twin.blamed.file) == ("train.py", MODELING)
    assert [cause.id for cause in result.causes] == [LENGTH, HARDWARE]


def test_a_twin_of_another_op_is_not_believed():
    result = explain(INDEX_ASSERT + traceback(error="IndexError: Target 3 is out of bounds."))
    assert (result.ops[0], result.causes[0].id) == ("index", INDEX)
    assert "two faults" in result.notes[0]


OUT_OF_BOUNDS = "IndexError: index 7 is out of bounds for dimension 0 with size 4"


@pytest.mark.parametrize(
    "log",
    [
        traceback("x = rows[i]", "IndexError: list index out of range"),
        traceback("x = rows[i]", "IndexError: index 7 is out of bounds for axis 0 with size 4"),
        traceback("x = rows[7]", OUT_OF_BOUNDS),
        stack(
            (f"{SITE}/torch/utils/data/_utils/fetch.py", "fetch", "self.dataset[i]"),
            error=OUT_OF_BOUNDS,
        ),
    ],
)
def test_errors_that_no_gpu_turns_into_an_assert(log):
    result = explain(log)
    assert (result.failure, result.cpu_twin, result.causes) == ("exception", None, [])


TRAP = (
    "Callback: Queue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION: "
    "An HSAIL operation resulted. code: 0x1016\n"
)


def test_rocms_trap_may_be_an_assert():
    result = explain(
        TRAP
        + traceback(error="RuntimeError: HIP error: unspecified launch failure", prefix="[rank3]: ")
    )
    assert (result.is_device_assert, result.may_hide_assert, result.failure) == (
        False,
        True,
        "exception",
    )
    assert (result.ranks, result.blamed.file, "0x1016" in result.failure_line) == (
        [3],
        "train.py",
        True,
    )
    assert "Other faults" in result.notes[0] and "amdgpu" in result.causes[-1].check


def test_rocms_other_lines_settle_it():
    assert explain(
        "/a/Loss.hip:2: k: Device-side assertion `t < n_classes' failed.\n" + TRAP
    ).ops == ["nll_loss"]
    assert (
        explain("Memory access fault by GPU node-2 on address 0x7f\n" + TRAP).failure
        == "illegal-access"
    )


@pytest.mark.parametrize("condition", ["", "input[0] != 0"])
@pytest.mark.parametrize(
    "op", ["index_copy", "scatter", "scatter_add", "scatter_reduce", "index_add"]
)
def test_deterministic_ops_assert_as_index_put_does(op, condition):
    line = assert_line("TensorCompare.cu:112: _assert_async_cuda_kernel", condition)
    assert explain(line).ops[0] == "index_put" and op in explain(line).ops
    result = explain(line + traceback(f"out.{op}_(0, index, source)"))
    assert (result.ops[0], result.traceback_misleading, result.causes[0].id) == (op, False, INDEX)
    assert "use_deterministic_algorithms" in result.notes[0]


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        (
            r'delta >=0 && "expected gemm dimension to be greater or equal 0\n"',
            usual_causes.OFFSETS,
        ),
        (
            r'offset <= tensor_ShapeA[0] && "expected offset to be less than tensor size\n"',
            usual_causes.OFFSETS,
        ),
        (
            r'delta % align == 0 && "expected input tensor dynamic dimension byte size to be non-negative multiple\n"',
            usual_causes.UNALIGNED_GROUP,
        ),
    ],
)
def test_grouped_mm(condition, cause):
    line = assert_line("GroupMMCommon.cuh:64: prepare_grouped_gemm_data", condition)
    result = explain(line + traceback("out = F.grouped_mm(tokens, experts, offs=ends)"))
    assert (result.ops[0], result.condition, result.traceback_misleading) == (
        "_grouped_mm",
        condition,
        False,
    )
    assert (result.causes[0], result.position.noun, result.position.values) == (cause, "group", [7])


def test_the_released_keys_and_attributes_remain():
    released = [
        *(
            "is_device_assert",
            "ops",
            "traceback_misleading",
            "ranks",
            "ranks_from_launcher",
            "failure",
            "failure_line",
        ),
        *(
            "may_hide_assert",
            "kernel",
            "condition",
            "assert_lines",
            "other_kernels",
            "bound",
            "position",
            "blamed",
        ),
        *("causes", "xids", "in_notebook", "capture_command", "notes"),
    ]
    result = explain(ASSERT + traceback())
    assert [field.name for field in dataclasses.fields(result)][: len(released)] == released
    assert {"schema", *released} <= set(result.to_json())
    assert {"file", "line", "source", "error"} <= set(result.to_json()["blamed"])
