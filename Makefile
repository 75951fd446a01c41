PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
READY := .venv/.ready
LOCK := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: serve test test-slow bench lint format protos lock

serve: $(READY)
	$(BIN)/tensord serve $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

protos: $(UV)
	UV=$(UV) protos/generate

lock: $(UV)
	$(LOCK) pyproject.toml --extra server --group dev -o requirements/dev.txt
	$(LOCK) pyproject.toml --extra server -c requirements/dev.txt -o requirements/server.txt

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0

$(READY): pyproject.toml requirements/dev.txt | $(UV)
	$(UV) pip install --quiet --python .venv -r requirements/dev.txt -e .
	touch $@
