name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 25
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
        python: ["3.11"]
        include:
          - os: ubuntu-latest
            python: "3.15"
          - os: windows-latest
            python: "3.11"
            # The other folders' tests need POSIX's signals, limits and file modes, or MPI.
            folders: >-
              tests/api tests/autograd tests/data tests/frozen tests/functional tests/gguf
              tests/inference tests/keras tests/kernels tests/models tests/nn tests/optim tests/text
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/test.sh -q ${{ matrix.folders }}
        shell: bash
        env:
          PYTHON: python
