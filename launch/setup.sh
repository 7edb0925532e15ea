#!/usr/bin/env bash
# Makes .venv in the checkout and installs the project there. Repeating it costs nothing.
# Usage: launch/setup.sh [EXTRA...], with extras from setup.cfg: cuda, tpu, torch, test.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .venv/bin/pip ]]; then
  case $(uname -sm) in
    Linux\ * | 'Darwin arm64') ;;
    *) # array_record has no wheel for Windows, and grain none for Intel Macs.
      echo 'error: crec_jax needs Linux, or a Mac with Apple silicon. On Windows, use WSL.' >&2
      exit 1
      ;;
  esac
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: crec_jax needs Python 3.11 or newer. Name one with PYTHON=python3.11." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi

# Whether a distribution is in .venv.
has() {
  compgen -G ".venv/lib/*/site-packages/$1-*.dist-info" >/dev/null
}

# PyPI's PyTorch brings CUDA 13, whose files overwrite those of JAX's CUDA 12, or gigabytes that a
# TPU can't use. So beside JAX for an accelerator, PyTorch is its CPU build.
keep_cuda_apart() {
  if [[ ,$extras, == *,cuda,* ]] && has nvidia_cudnn_cu13; then
    echo "error: .venv holds PyTorch's CUDA 13, which clashes with JAX's CUDA 12." \
      "Delete .venv and run: launch/setup.sh cuda torch" >&2
    exit 1
  fi
  [[ ,$extras, =~ ,(torch|test), ]] || return 0
  if [[ ,$extras, =~ ,(cuda|tpu), ]] || has jax_cuda12_plugin || has libtpu; then
    .venv/bin/python -m pip install --quiet --no-deps "$(grep -o 'torch==[0-9.]*' setup.cfg)" \
      --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" >&2
  fi
}

extras=$(IFS=,; echo "$*")
installed=".venv/installed-$extras"
if ! cmp -s setup.cfg "$installed"; then
  echo "Installing into .venv; this takes a few minutes, once." >&2
  keep_cuda_apart
  .venv/bin/python -m pip install --quiet --editable ".${extras:+[$extras]}" >&2
  cp setup.cfg "$installed"
fi
