name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # A job for each: together their copies of torch would fill a runner's disk.
        env: [lint, types, core, kernels, sanitize, deepspeed, megatron]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test ENVS=${{ matrix.env }}

  core-wheels:
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel packages/msamp-core --output-dir wheels
      - uses: actions/upload-artifact@v4
        with:
          name: core-wheels-${{ matrix.runner }}
          path: wheels/

  sdists-and-adapters:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdists-and-adapters
          path: |
            dist/*.tar.gz
            dist/*-none-any.whl
