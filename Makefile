PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format learn2learn

demo: .venv/.installed
	$(BIN)/fsl-wfrm demo

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

learn2learn: .venv/.learn2learn

.venv/.learn2learn: scripts/install_learn2learn.py | .venv/.installed-dev
	$(BIN)/python $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/.installed
