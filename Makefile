PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
FLOORS ?= .venv/floors
# Where to get PyTorch, such as its own index of CPU builds. By default, wherever pip looks.
TORCH_INDEX ?=
OLDEST_PYTHON := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)

# Few of the dependencies' modules are ever imported, so those are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

# The project's own install then finds PyTorch there, and keeps it.
install_torch = $(if $(TORCH_INDEX),$(BIN)/pip install torch torchvision --index-url '$(TORCH_INDEX)')

.PHONY: demo docs test test-floors lint format learn2learn test-simulated-gpu gpu-kit gpu-check

demo: .venv/.installed
	$(BIN)/fsl-wfrm demo --html runs/demo.html

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

# Most tests are too small to use a second thread, so files run side by side instead.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

# The simulation cannot be undone, so these tests have a process of their own.
test-simulated-gpu: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -p tests.simgpu -m cuda --numprocesses $(WORKERS) $(ARGS)

# Between them, these call each of the users' dependencies, which are held at their lowest versions.
FLOOR_TESTS := tests/test_reference_episode.py tests/test_stored_formats.py tests/images \
	tests/backbones/test_generic.py tests/cli/test_commands.py tests/cli/test_fit.py \
	tests/model/test_stored_models.py tests/model/test_export.py tests/model/test_estimator.py \
	tests/episodes/convert/test_raw.py tests/episodes/convert/test_records.py \
	tests/episodes/convert/test_specs.py tests/dg/test_targets.py tests/report/test_report.py \
	tests/runtime/test_atomic.py

test-floors: $(FLOORS)/.installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest $(FLOOR_TESTS) $(ARGS)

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

$(BIN)/pip $(FLOORS)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(OLDEST_PYTHON)".split("."))))' \
		|| { echo "$(PYTHON) is not Python $(OLDEST_PYTHON) or later. Name one, as in: make PYTHON=python$(OLDEST_PYTHON)" >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)

$(FLOORS)/.installed: pyproject.toml | $(FLOORS)/bin/pip
	$(FLOORS)/bin/python scripts/floors.py > $(FLOORS)/constraints.txt
	$(FLOORS)/bin/pip install --no-compile --constraint $(FLOORS)/constraints.txt \
		--editable '.[heic,onnx,web]' httpx hypothesis markdown-it-py pandas pytest tfrecord
	touch $@

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(install_torch)
	$(BIN)/pip install --editable '.[onnx,web]'
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(install_torch)
	$(BIN)/pip install --no-compile --editable '.[dev]'
	touch $@ .venv/.installed
