#!/usr/bin/env bash
#SBATCH --job-name=crec
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, Slurm signals the tasks. They save, and the job requeues.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: sbatch [RESOURCES] launch/slurm.sh [TRAIN FLAGS]
       launch/slurm.sh --dry-run [TRAIN FLAGS]

Submit from the checkout, with one task for each GPU:
  sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=9 --time=12:00:00 \
    launch/slurm.sh --config=configs/crec.py:refcoco --annotations=packed --workdir=runs/refcoco

PYTHON names the interpreter (default: .venv/bin/python), and MAX_RESTARTS the most requeues (100).
TEXT
}

# From Slurm 22.05 to 23.11, srun doesn't inherit --cpus-per-task. --gpus-per-task hides a node's
# other GPUs from a task, and with them the fast links between them.
command=(srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
command+=(${SLURM_GPUS_PER_TASK:+--gpu-bind=none} "${PYTHON:-.venv/bin/python}" -m crec_jax.main train --distributed)

# Anywhere among the flags: passed on to train, it would take up the allocation only to be refused.
dry_run=false
for word in "$@"; do
  case $word in
    -h | --help) usage && exit ;;
    --dry[-_]run) dry_run=true ;;
    *) command+=("$word") ;;
  esac
done

if $dry_run; then
  printf '%q ' "${command[@]}"
  echo
  exit
fi
if [[ -z ${SLURM_JOB_ID-} ]]; then
  echo 'error: submit this script with sbatch, or give --dry-run; see --help.' >&2
  exit 2
fi

# The early signal spares this shell. One that reaches it is from scancel, or from a preemption
# that Slurm requeues by itself.
is_ended=false
trap 'is_ended=true' TERM
status=0
"${command[@]}" || status=$?

# 75: saved on a signal. 143: SIGTERM outside the training loop, with nothing to save.
if ((status == 75 || status == 143)) && ! $is_ended; then
  if ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-100})); then
    exec scontrol requeue "$SLURM_JOB_ID"
  fi
  echo "Giving up after ${SLURM_RESTART_COUNT:-0} restarts. Submit it again to resume." >&2
fi
exit "$status"
