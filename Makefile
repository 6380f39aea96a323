# Each target sets up what it needs in a virtual environment, and leaves your torch alone.
# test-gpu and bench-gpu install nothing: they use the Python and torch that are there.
PYTHON ?= python3
VENV ?= .venv
# The tests imitate CUDA on a CPU build of torch, in a way that was checked on this release.
TORCH ?= torch==2.13.0
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
OLDEST = torch==2.0.1 transformers==4.31.0 accelerate==0.21.0 'numpy<2'
QUICK = $(addprefix tests/,analysis cuda frameworks golden logs report scan shadow)
RUN = PATH="$(abspath $(VENV))/bin:$$PATH"
PYTEST_OPTIONS = -n 2 --dist loadgroup -rfEs
HAS_TORCH = -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
GPU_PYTHON = $(shell ! $(PYTHON) $(HAS_TORCH) && test -x $(VENV)/bin/python && echo $(VENV)/bin/python || echo $(PYTHON))
FROM_CLONE = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON)

.PHONY: setup demo test test-quick test-all test-wheel test-gpu test-oldest lint sweep bench bench-gpu sample goldens screenshot clean

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --upgrade pip
	$(VENV)/bin/python $(HAS_TORCH) || $(VENV)/bin/python tools/install_torch.py '$(TORCH)' '$(TORCH_CPU_INDEX)'
	$(VENV)/bin/pip install -q -e '.[dev]'
	touch $@

demo: setup
	$(RUN) python -m tools.demo

test: setup
	$(RUN) pytest $(PYTEST_OPTIONS) -m 'not slow'

test-quick: setup
	$(RUN) pytest $(PYTEST_OPTIONS) -m 'not slow' $(QUICK)

test-all: setup
	$(RUN) pytest $(PYTEST_OPTIONS)

# The wheel gets an environment of its own, which borrows the libraries and the tests but not the
# checkout's package: -I and `pythonpath=` keep that behind the wheel. SHARE picks the crash cases.
test-wheel: setup
	rm -rf .venv-wheel
	$(VENV)/bin/python -m venv --without-pip .venv-wheel
	$(VENV)/bin/python -m build --wheel --outdir .venv-wheel/dist . >/dev/null
	$(VENV)/bin/pip --python .venv-wheel/bin/python install -q --no-deps .venv-wheel/dist/*.whl
	printf '%s\n' "$(abspath $(VENV))"/lib/*/site-packages "$(CURDIR)" > "$$(echo .venv-wheel/lib/*/site-packages)/borrowed.pth"
	.venv-wheel/bin/python -I -c 'import replay, sys; assert replay.__file__.startswith(sys.prefix)'
	$(RUN) REPLAY_TEST_SHARE=$(SHARE) .venv-wheel/bin/python -I -m pytest -o pythonpath= $(PYTEST_OPTIONS) -m wheel

test-gpu:
	$(FROM_CLONE) -m tests.gpu_run $(PYTEST_ARGS)

test-oldest: .venv-oldest/.ready
	PATH="$(abspath .venv-oldest)/bin:$$PATH" pytest tests/test_any_version.py

.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q $(OLDEST) pytest -e .
	touch $@

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

sweep: setup
	$(RUN) python -m benchmarks.sweep
	$(RUN) python -m benchmarks.weights_sweep
	$(RUN) python -m benchmarks.nan_sweep
	$(RUN) python -m benchmarks.op_sweep

bench: setup
	$(RUN) python -m benchmarks.diagnose
	$(RUN) python -m benchmarks.overhead
	$(RUN) python -m benchmarks.preflight
	$(RUN) python -m benchmarks.endurance
	$(RUN) python -m benchmarks.weights_memory
	$(RUN) python benchmarks/scan.py
	$(RUN) python benchmarks/logs.py

bench-gpu:
	$(FROM_CLONE) -m benchmarks.gpu

sample: setup
	$(RUN) python -m tools.make_sample

goldens: setup
	$(RUN) python -m tools.update_goldens

screenshot: setup
	$(RUN) python -m tools.screenshot

clean:
	rm -rf .venv .venv-oldest .venv-wheel build dist crash_dir
