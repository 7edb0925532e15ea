#!/usr/bin/env bash
# What tpu.sh runs on each worker: `setup EXTRAS [gs://FILE...]`, `train CACHE FLAGS...` or `stop`.
set -euo pipefail
cd "$(dirname "$0")/.."

# A run holds this lock for as long as it lives, so its recorded id is never another process's.
exec 9>>train.lock

stop() {
  flock --nonblock 9 && return
  kill -TERM "$(cat train.pid)" || true
  flock --timeout 300 9 && return
  kill -KILL "$(cat train.pid)" || true
  flock 9
}

setup() {
  local extras=$1 file
  shift
  stop # A run that has lost its launcher still holds the chips.
  # TPU images may have an older Python than the package needs; uv brings its own.
  [[ -x .uv/bin/uv ]] || python3 -m pip install --quiet --upgrade --target .uv uv
  .uv/bin/uv python install --quiet 3.11
  PYTHON=$(.uv/bin/uv python find --system 3.11) bash launch/setup.sh "$extras"
  for file in "$@"; do
    [[ -e ${file##*/} ]] || gcloud storage cp "$file" .
  done
}

train() {
  # gcloud repeats a command whose connection broke, but the workers can only start together.
  flock --nonblock 9 || { stop && exit 75; }
  echo $$ >train.pid
  export JAX_COMPILATION_CACHE_DIR=$1
  shift
  exec > >(tee -p -a train.log 9>&-) 2>&1 # With -p, the run outlives its connection.
  exec .venv/bin/python -m crec_jax.main train --distributed "$@"
}

case ${1-} in
  setup | train | stop) "$@" ;;
  *) echo 'error: launch/tpu.sh runs this script; see its --help.' >&2 && exit 2 ;;
esac
