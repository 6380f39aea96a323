"""A wrapped job sees, prints and ends as the bare one does."""

import fcntl
import os
import signal
import struct
import subprocess
import termios

import pytest

from replay.launch.relay import Tail
from tests.support import capture, diagnose, finish, python_with_only_torch, run, script, start

WRAP = ["replay", "capture"]
REPORTER = """
    import os, sys, replay, torch
    torch.nn.Embedding(3, 1)(torch.tensor([1]))
    heavy = sorted({"pandas", "click", "rich"} & set(sys.modules))
    print(sys.argv, __name__, os.getcwd(), sys.path, sys.stdin.read(), replay.MINE, sys.customised, heavy)
    print("to stderr", file=sys.stderr)
    sys.exit(7)
"""


def test_arguments_streams_status_and_the_users_own_modules(tmp_path):
    (tmp_path / "site").mkdir()
    script(tmp_path / "site", "import sys; sys.customised = True", "sitecustomize.py")
    script(tmp_path, "MINE = 'mine'", "replay.py")
    command = ["python", script(tmp_path, REPORTER), "--dir", "x y", "--help", "--", "$HOME"]
    bare, wrapped = (
        run([*prefix, *command], tmp_path, {"PYTHONPATH": str(tmp_path / "site")}, "typed")
        for prefix in ([], WRAP)
    )
    assert (wrapped.returncode, wrapped.stdout) == (
        7,
        bare.stdout,
    ) and "typed mine True []" in bare.stdout
    (launch,) = (tmp_path / "crash_dir").iterdir()
    command = f"replay diagnose crash_dir/{launch.name}"
    assert wrapped.stderr == f"{bare.stderr}replay: the last batches are saved. Next: {command}\n"


def test_streams_that_share_a_file_keep_their_order(tmp_path):
    loop = "for n in $(seq 200); do echo $n; echo $n >&2; done"
    done = finish(start([*WRAP, "sh", "-c", loop], tmp_path, stderr=subprocess.STDOUT))
    assert done.stdout.splitlines()[:400] == [str(n // 2) for n in range(2, 402)]


def test_a_terminal_stays_a_terminal(tmp_path):
    outputs = []
    for prefix in ([], WRAP):
        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
        probe = (
            "import os; print([os.isatty(n) for n in range(3)], os.get_terminal_size(2)); "
            "os.write(2, b'a\\rb\\n')"
        )
        finish(
            start(
                [*prefix, "python", "-c", probe],
                tmp_path,
                stdin=theirs,
                stdout=theirs,
                stderr=theirs,
            )
        )
        outputs.append(os.read(ours, 4096))
        os.close(ours), os.close(theirs)
    assert (
        outputs[1].startswith(outputs[0])
        and b"[True, True, True]" in outputs[0]
        and b"97" in outputs[0]
    )


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to replay", "to the group"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_job_exactly_once(tmp_path, send, number):
    counting = f"""
        import signal, sys, time
        seen = []
        signal.signal({int(number)}, lambda *_: seen.append(1))
        print("ready", flush=True)
        while not seen:
            time.sleep(0.01)
        time.sleep(0.5)
        sys.exit(40 + len(seen))
    """
    process = start([*WRAP, "python", script(tmp_path, counting)], tmp_path)
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    assert finish(process).returncode == 41


@pytest.mark.parametrize("name", ["KILL", "ABRT", "TERM"])
def test_death_by_a_signal_is_passed_on(tmp_path, name):
    assert (
        run([*WRAP, "sh", "-c", f"ulimit -c 0; kill -{name} $$"], tmp_path).returncode
        == -signal.Signals[f"SIG{name}"]
    )


def test_a_process_left_running_keeps_its_stderr(tmp_path):
    assert "late\n" in run([*WRAP, "sh", "-c", "(sleep 1; echo late >&2) &"], tmp_path).stderr


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["python", "-c", "pass"], 0, "no process called"),
        (["python", "-I", "-c", "raise SystemExit(3)"], 3, "-I, -E and -S"),
        (["no-such-command"], 127, "cannot run"),
        (["--dir", "/dev/null/x", "sh", "-c", "exit 5"], 5, "runs without capture"),
    ],
)
def test_it_says_why_nothing_was_recorded(tmp_path, command, status, said):
    done = run([*WRAP, *command], tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1) and said in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.wheel
def test_another_interpreter_and_a_rerun_that_keeps_the_first_crash(tmp_path):
    """The job's Python has torch and what torch needs: no replay, NumPy, safetensors or
    cloudpickle.
    """
    python = python_with_only_torch(tmp_path / "other")
    train = """
        import sys, torch
        class Net(torch.nn.Embedding):
            def forward(self, ids):
                return super().forward(ids + 1)
        Net(5, 1)(torch.tensor([int(sys.argv[1])]))
    """
    for index in (6, 1, 8):
        capture([python, script(tmp_path, train), index], tmp_path)
    latest, first = diagnose(tmp_path), diagnose(tmp_path, "--attempt", "1")
    assert (latest["fault"]["value"], first["fault"]["value"], latest["attempts"]) == (9, 7, 2)
    assert latest["ended"] == "exception" and "IndexError" in latest["ended_detail"]


@pytest.mark.slow
def test_inductor_compiles_the_same_graphs_to_the_same_numbers(tmp_path):
    """Here the recorder is in place before Dynamo is imported, as it is in every real job."""
    train = """
        import torch
        torch.manual_seed(0)
        model = torch.compile(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)), fullgraph=True)
        for ids in torch.utils.data.DataLoader(torch.randint(9, (12,)), 4):
            loss = torch.nn.functional.cross_entropy(model(ids), ids)
            loss.backward()
            print(loss.item().hex(), dict(torch._dynamo.utils.counters["stats"]))
    """
    command = ["python", script(tmp_path, train)]
    bare, wrapped = run(command, tmp_path), capture(command, tmp_path, "--keep")
    assert bare.stdout == wrapped.stdout and bare.stdout.count("'unique_graphs': 1") == 3
    assert diagnose(tmp_path)["verdict"] == "not-reproduced"


def test_the_kept_log_is_bounded_and_holds_the_first_assert():
    tail = Tail()
    tail.add(b"kernel: Assertion `first` failed.\n")
    for _ in range(2000):
        tail.add(b"noise\n" * 1000)
    tail.add(b"the end")
    assert len(tail.text()) < 600 << 10
    assert tail.text().startswith(b"kernel: Assertion `first`") and tail.text().endswith(b"the end")
