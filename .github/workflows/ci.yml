name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The compilers, qemu and the linters are Debian 12's.
    container: python:3.11-bookworm
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-packages]
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ${{ matrix.command }}

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel==4.3.5 --output-dir dist
      - if: runner.arch == 'X64'
        run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ runner.arch }}
          path: dist
