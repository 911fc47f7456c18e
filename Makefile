# Each target sets up all that it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PROGRAMS ?= 10000

.PHONY: test lint demo bench fuzz test-arm

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

bench: .venv/has-bench
	$(BIN)/pytest bench --import-mode=prepend --benchmark-columns=median,min,max $(ARGS)

fuzz: .venv/has-dev
	$(BIN)/python -m tests.fuzz --programs $(PROGRAMS)
	$(BIN)/python -m tests.fuzz --programs $$(($(PROGRAMS) / 20)) --nested
	$(BIN)/python -m tests.fuzz --programs $$(($(PROGRAMS) / 10)) --small-loops
	$(BIN)/python -m tests.fuzz --programs $$(($(PROGRAMS) / 100)) --compiled-torch
	$(BIN)/python -m tests.fuzz --programs $$(($(PROGRAMS) / 20)) --lanes
	$(BIN)/python -m tests.fuzz.twins $$(($(PROGRAMS) / 10))

# Needs Debian's qemu-user and gcc-aarch64-linux-gnu, or their like.
test-arm: .venv/has-dev
	GRAPHC_TEST_ARM=1 $(BIN)/pytest tests/llvm -k neon

.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[$*]"
	touch $@
