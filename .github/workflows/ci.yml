name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # weekly, to meet a new torch
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on a self-hosted runner with the label "gpu"
        type: boolean

permissions:
  contents: read

jobs:
  cpu:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Default sessions, python: "3.11", sessions: "" }
          - { name: Oldest torch, python: "3.10", sessions: "--session=oldest" }
          - { name: Newest torch, python: "3.13", sessions: "--session=torch(newest)" }
          - { name: GPU kernels compile, python: "3.11", sessions: "--session=kernels" }
          - { name: Every way to install, python: "3.12", sessions: "--session=package" }
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # a torch without CUDA's gigabytes
      UV_TORCH_BACKEND: cpu
      SESSIONS: ${{ matrix.sessions }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash ci/cpu.sh ${SESSIONS:+"$SESSIONS"}
      - if: ${{ !cancelled() && hashFiles('reports/*.md') != '' }}
        run: cat reports/*.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: reports/

  gpu:
    if: ${{ inputs.gpu }}
    runs-on: [self-hosted, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .nox/runner && .nox/runner/bin/python -m pip install nox
      - run: .nox/runner/bin/python -m nox --session gpu
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: GPU
          path: reports/
