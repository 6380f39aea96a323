"""Capture reads no memory that the job is not using, and leaves nothing on the job's tensors and
graphs.
"""

import types

import pytest
import torch
from torch import nn

import replay
from replay.frameworks.wrappers import local_values
from replay.record.model.weights import non_finite_weights, parameter_slots
from tests.support import capture, run, script

PROTECT = """
import ctypes, mmap, torch
from torch import nn

def in_own_memory(trained):
    layer, pool = nn.Linear(64, 64, bias=False), mmap.mmap(-1, 64 * 64 * 4)
    layer.weight = nn.Parameter(torch.frombuffer(pool, dtype=torch.float32).view(64, 64), trained)
    return layer

def set_awake(layer, awake):
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(layer.weight.data_ptr()), 64 * 64 * 4, 3 * awake)

policy, sampler = in_own_memory(True), in_own_memory(False)
optimizer = torch.optim.SGD(policy.parameters(), 0.1)
for step in range(6):
    set_awake(policy, False), set_awake(sampler, True)
    with torch.inference_mode():
        rollout = sampler(torch.ones(2, 64))
    set_awake(policy, True), set_awake(sampler, False)
    loss = (policy(rollout.clone()) / (step != 2)).sum()  # a NaN that the job skips
    loss.backward()
    if loss.isfinite():
        optimizer.step()
    optimizer.zero_grad()
set_awake(policy, False)
print("done")
"""

COMPILED_AUTOGRAD = """
import torch, torch._dynamo
from torch import nn
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3))
for _ in range(3):
    loss = model(torch.randint(20, (4,))).abs().sqrt().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
print(model[1].weight.grad.sum().item(), counters["stats"]["unique_graphs"], len(counters["graph_break"]))
"""


def test_models_that_sleep_in_turn_are_not_read(tmp_path):
    done = capture(["python", script(tmp_path, PROTECT)], tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


@pytest.mark.slow
def test_compiled_autograd_sees_no_hook(tmp_path):
    command = ["python", script(tmp_path, COMPILED_AUTOGRAD)]
    bare = run(command, tmp_path)
    assert bare.returncode == 0 and capture(command, tmp_path).stdout == bare.stdout


def test_a_buffer_that_was_an_input_and_an_output_can_be_swapped(folder):
    class Table(nn.Linear):
        def forward(self, rows):
            return self.shown(rows) * self.weight

    model = Table(2, 2)
    model.shown = nn.Identity()
    model.register_buffer("rows", torch.ones(2, 2))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with replay.capture(folder):
            for _ in range(2):
                model(model.rows)
            model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model.rows.tolist() == [[2, 2], [2, 2]]


def test_a_large_frozen_table_on_the_host_leaves_the_weights_unknown():
    model = nn.Linear(2, 2)
    model.table = nn.Parameter(torch.zeros(1).expand(1 << 25), requires_grad=False)
    assert non_finite_weights(parameter_slots({"": model})) is None
    model.bias.data[0] = torch.nan
    assert non_finite_weights(parameter_slots({"": model})) == ["bias"]


@pytest.mark.parametrize("marked", ["parameter", "module"])
def test_packed_nibbles_are_not_taken_for_nan(marked):
    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(
        torch.full((4, 1), -1, dtype=torch.int16).view(torch.bfloat16), requires_grad=False
    )
    (model if marked == "module" else model.weight).quant_state = types.SimpleNamespace()
    assert model.weight.isnan().all() and non_finite_weights(parameter_slots({"": model})) == []


@pytest.mark.parametrize(
    "partition", [torch.ones(()), torch.ones(4)], ids=["on-nvme", "group-destroyed"]
)
def test_a_zero_partition_that_cannot_be_placed_is_empty(partition):
    parameter = nn.Parameter(torch.empty(0))
    vars(parameter).update(
        ds_tensor=partition, ds_shape=(2, 3), ds_process_group=types.SimpleNamespace
    )
    assert local_values(parameter)[0].numel() == 0
