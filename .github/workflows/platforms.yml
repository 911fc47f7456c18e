name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  native-code:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: 1
      GRAPHC_TEST_EVERY_ISA: 1
      PIP_CONSTRAINT: constraints.txt
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install graphc with no extras
        run: python -m pip install .
      - name: Run the README's example
        run: python -c "from tests.snippets import README, snippets; exec(snippets(README)[0])"
      - name: Install what the kernel tests need
        run: python -m pip install lief pytest pytest-xdist torch
      # The tests that are left out need fork, signals or POSIX permissions.
      - name: Run the kernel tests
        run: >-
          python -m pytest tests/llvm --numprocesses auto
          --ignore tests/llvm/runtime/test_process.py --ignore tests/llvm/runtime/test_cache.py
