PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin

# Few of the dependencies' modules are ever imported, so those are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format learn2learn test-simulated-gpu gpu-kit gpu-check

demo: .venv/.installed
	$(BIN)/fsl-wfrm demo --html runs/demo.html

# Most tests are too small to use a second thread, so files run side by side instead.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

# The simulation cannot be undone, so these tests have a process of their own.
test-simulated-gpu: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -p tests.simgpu -m cuda --numprocesses $(WORKERS) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

gpu-kit: .venv/.installed
	$(BIN)/python -m benchmarks.gpu_kit --data '$(DATA)' $(ARGS)

# Uses $(PYTHON)'s own packages and local files, since GPU machines often have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --copy-to '$(OUT)' $(ARGS)

learn2learn: .venv/.learn2learn

.venv/.learn2learn: scripts/install_learn2learn.py | .venv/.installed-dev
	$(BIN)/python $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[onnx,web]'
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable '.[dev]'
	touch $@ .venv/.installed
