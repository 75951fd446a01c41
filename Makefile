PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# Each worker starts servers of its own, so more than a few only compete.
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
READY := .venv/.ready
LOCK := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
EXTRAS := --extra server --extra onnx --extra tflite --extra postgres
GENERATED := client/tensord/v1 server/tensord_server/store/v1 server/tensord_server/rpc/inference/v1
# Only its model is used, so it stays out of the lock, where it would bring PyTorch.
SILERO_VAD := silero-vad==6.3
# Programs from conda-forge. Where they are on the PATH already, `make tools` is not needed.
TOOLS := $(CURDIR)/build/tools
export PATH := $(PATH):$(TOOLS)/bin

.PHONY: serve test test-slow test-replicas test-deploy test-grpcurl test-image test-install test-node
.PHONY: fuzz soak bench lint lint-protos check-protos format protos lock tools

serve: $(READY)
	$(BIN)/tensord serve $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

# It needs PostgreSQL's and HAProxy's programs, and starts instances of its own.
test-replicas: $(READY)
	$(BIN)/pytest -m replicas $(ARGS)

# These need more than Python: tests/delivery/conftest.py says what.
test-deploy test-grpcurl test-image test-install test-node: test-%: $(READY)
	$(BIN)/pytest tests/delivery -m $* $(ARGS)

fuzz soak: $(READY)
	PYTHONPATH=tests $(BIN)/python -m abuse.$@ $(ARGS)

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
	$(LOCK) pyproject.toml requirements/cuda.in $(EXTRAS) --extra cuda \
		--no-emit-package onnxruntime -c requirements/dev.txt -o requirements/cuda.txt

tools:
	micromamba create --quiet --yes --prefix $(TOOLS) --channel conda-forge \
		buf docker-compose grpcurl kubernetes-client

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0

$(READY): pyproject.toml requirements/dev.txt | $(UV)
	$(UV) pip install --quiet --python .venv -r requirements/dev.txt -e .
	$(UV) pip install --quiet --python .venv --no-deps $(SILERO_VAD)
	touch $@
