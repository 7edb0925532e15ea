#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Its arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

launch/setup.sh test
.ci/install-language-data .venv/bin/python
exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
