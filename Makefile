PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct

BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
PROTOC := .tools/protoc/.installed
# Where .ci/programs puts the programs that some tests run.
export PATH := $(CURDIR)/.tools/programs/bin:$(PATH)

# An edit repeats much of its input, so it shows speculation without a draft model.
define PROMPT
def order_total(items, tax_rate, discount):
    subtotal = 0
    for item in items:
        subtotal += item.price * item.quantity
    if discount is not None:
        subtotal -= subtotal * discount.percent / 100
    return round(subtotal * (1 + tax_rate), 2)

Rewrite this function so that it rounds to 3 decimal places.
endef
export PROMPT

.PHONY: install run test test-gpu bench chaos lint protos dashboard

install: .venv/.installed

run: install
	$(BIN)/longstride chat $(MODEL) --show-rounds --temperature 0 --max-tokens 256 --prompt "$$PROMPT"

test: .venv/.oracles
	$(BIN)/pytest -m "not gpu" --numprocesses 2 --dist loadfile

test-gpu: .venv/.oracles
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(BIN)/pytest -m gpu

# The default MODEL is for `make run`; the benchmark chooses its own by the device.
bench: install
	$(BIN)/python benchmarks/sweep.py build/bench.json \
		$(if $(filter-out file,$(origin MODEL)),--model "$(MODEL)") $(if $(DRAFT),--draft "$(DRAFT)")
	$(BIN)/python benchmarks/plot.py build/bench.json build/bench.svg

chaos: install
	PYTHONPATH=benchmarks $(BIN)/python -m tests.e2e.faults.chaos

lint: install $(PROTOC)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/buf lint
	rm -rf .tools/stubs && mkdir .tools/stubs
	$(call generate,.tools/stubs)
	@diff -rq -x __init__.py -x __pycache__ .tools/stubs/longstride/v1 services/longstride/v1 \
		|| { echo "The stubs are out of date: run make protos"; exit 1; }

dashboard: install
	$(BIN)/python deploy/grafana/generate.py

protos: $(PROTOC)
	rm -f services/longstride/v1/*_pb2*
	$(call generate,services)

generate = .tools/protoc/bin/python -m grpc_tools.protoc -Iprotos \
	--python_out=$1 --pyi_out=$1 --grpc_python_out=$1 protos/longstride/v1/*.proto

# torch goes first, because its CUDA build chooses the version of Triton.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(BIN)/pip show --quiet triton 2>/dev/null || $(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/.oracles: .venv/.installed tests/oracles.txt
	$(INSTALL) --no-deps --requirement tests/oracles.txt
	touch $@

# Stubs from this version load under protobuf 5 to 7. It needs an older protobuf than the server's.
$(PROTOC): Makefile
	$(PYTHON) -m venv .tools/protoc
	.tools/protoc/bin/pip install grpcio-tools==1.71.2
	touch $@
