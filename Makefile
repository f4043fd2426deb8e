PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-quick lint torture fixtures bench

# Compiled here, since an editable install leaves that to the first run, which may not be allowed to write.
setup: .venv/installed
	@$(BIN)/python -m compileall -q ckptool

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/base-installed

# The demo needs no extra and no tool.
.venv/base-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

demo: .venv/base-installed
	@rm -f .venv/demo.state
	@cd fixtures/checkpoints && run() { printf '\n$$ ckptool %s\n' "$$1"; eval "../../$(BIN)/ckptool $$1"; } && \
	run "ls tf2-run" && \
	run "read tf2-run 'embed[100:104, :6]'" && \
	{ run "scan tf2-run --state ../../.venv/demo.state --max-bytes 100kB"; [ $$? = 75 ]; } && \
	run "scan tf2-run --state ../../.venv/demo.state"

test: setup
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test-quick: setup
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for system in darwin win32; do $(BIN)/mypy --platform $$system --cache-dir .mypy_cache/$$system || exit; done
	$(BIN)/lint-imports

# The fault tests, on every core. They print a table of counts for each part, and fail on any finding.
MINUTES ?= 12
torture: setup
	$(BIN)/python -m tests.torture --minutes $(MINUTES)

# The real frameworks get an environment of their own. Only the fixtures and the benchmark need it.
.venv-frameworks/installed: fixtures/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --requirement $<
	touch $@

fixtures: .venv-frameworks/installed
	.venv-frameworks/bin/python fixtures/make.py
	.venv-frameworks/bin/python fixtures/writers/adapters.py
	.venv-frameworks/bin/python fixtures/writers/architectures.py
	.venv-frameworks/bin/python fixtures/writers/dialects.py
	.venv-frameworks/bin/python fixtures/writers/download.py
	.venv-frameworks/bin/python fixtures/writers/families.py
	.venv-frameworks/bin/python fixtures/writers/quantized.py
	.venv-frameworks/bin/python fixtures/writers/quantized_onnx.py
	.venv-frameworks/bin/python fixtures/writers/runs.py

# The folder of the workloads, a Python that has the frameworks, and further arguments such as `--release DIR`.
BENCH ?= .bench
PEER_PYTHON ?= .venv-frameworks/bin/python
BENCH_ARGS ?=
FRAMEWORKS := $(if $(filter .venv-frameworks/%,$(PEER_PYTHON)),.venv-frameworks/installed)
WORKLOADS := $(addprefix $(BENCH)/,done adapters/done awkward/done megatron/done pipeline/done quantized/done zero3/done)

$(BENCH)/done: SCRIPT = workloads
$(BENCH)/adapters/done: SCRIPT = adapter_workloads
$(BENCH)/awkward/done: SCRIPT = awkward_workloads
$(BENCH)/megatron/done: SCRIPT = megatron_workloads
$(BENCH)/pipeline/done: SCRIPT = pipeline_workloads
$(BENCH)/quantized/done: SCRIPT = quantized_workloads
$(BENCH)/zero3/done: SCRIPT = rank_workloads
$(WORKLOADS): | $(FRAMEWORKS)
	$(PEER_PYTHON) fixtures/benchmark/$(SCRIPT).py $(BENCH)

bench: setup $(FRAMEWORKS) $(WORKLOADS)
	$(BIN)/python -m fixtures.benchmark $(BENCH) --peer-python $(PEER_PYTHON) $(BENCH_ARGS)
