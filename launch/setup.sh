#!/usr/bin/env bash
# Makes .venv in the checkout and installs the project there. Repeating it costs nothing.
# Usage: launch/setup.sh [EXTRA...], with extras from setup.cfg: cuda, tpu, torch, test.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .venv/bin/pip ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: crec_jax needs Python 3.11 or newer. Name one with PYTHON=python3.11." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi

extras=$(IFS=,; echo "$*")
installed=".venv/installed-$extras"
if ! cmp -s setup.cfg "$installed"; then
  echo "Installing into .venv; this takes a few minutes, once." >&2
  .venv/bin/python -m pip install --quiet --editable ".${extras:+[$extras]}" >&2
  cp setup.cfg "$installed"
fi
