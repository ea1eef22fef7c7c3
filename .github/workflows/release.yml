# Builds and checks every distribution. A version tag also publishes them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN"
      - uses: actions/setup-python@v7
        with:
          python-version: "3.x"
      - if: runner.os == 'Linux'
        run: scripts/wheel
      - if: runner.os != 'Linux'
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Check with the newest Python
        run: python packaging/check.py dist/*.whl
      - uses: actions/setup-python@v7
        with:
          python-version: "3.10"
      - name: Check with the oldest Python
        run: python packaging/check.py dist/*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN"
      - uses: actions/setup-python@v7
        with:
          python-version: "3.x"
      - run: python -m pip install build && python -m build --sdist
      - name: The tag names this version
        if: github.ref_type == 'tag'
        run: ls "dist/memwarden-${GITHUB_REF_NAME#v}.tar.gz"
      - run: python packaging/check.py dist/*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: source
          path: dist/*.tar.gz
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [wheel, source]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
