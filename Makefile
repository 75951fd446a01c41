PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
READY := .venv/.ready
LOCK := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
EXTRAS := --extra server --extra onnx --extra tflite
GENERATED := client/tensord/v1 server/tensord_server/store/v1
# Programs from conda-forge. Where they are on the PATH already, `make tools` is not needed.
TOOLS := $(CURDIR)/build/tools
export PATH := $(PATH):$(TOOLS)/bin

.PHONY: serve test test-slow test-grpcurl test-image test-install bench
.PHONY: lint lint-protos check-protos format protos lock tools

serve: $(READY)
	$(BIN)/tensord serve $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

# These need more than Python: tests/delivery/conftest.py says what.
test-grpcurl test-image test-install: test-%: $(READY)
	$(BIN)/pytest tests/delivery -m $* $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-protos:
	cd protos && buf lint

check-protos: protos
	git diff --exit-code HEAD -- $(GENERATED)
	! git ls-files --others --exclude-standard $(GENERATED) | grep .

format: $(READY)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

protos: $(UV)
	UV=$(UV) protos/generate

lock: $(UV)
	$(LOCK) pyproject.toml $(EXTRAS) --group dev -o requirements/dev.txt
	$(LOCK) pyproject.toml $(EXTRAS) -c requirements/dev.txt -o requirements/server.txt

tools:
	micromamba create --quiet --yes --prefix $(TOOLS) --channel conda-forge buf grpcurl

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0

$(READY): pyproject.toml requirements/dev.txt | $(UV)
	$(UV) pip install --quiet --python .venv -r requirements/dev.txt -e .
	touch $@
