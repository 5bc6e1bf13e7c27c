#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable '.[dev]'
# Tiny models gain nothing from threads, so each core runs tests of its own.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 "$@"
