import pathlib
import subprocess
import sys

import pytest

TRAIN = [".venv/bin/python", "-m", "crec_jax.main", "train", "--distributed"]
LAUNCH = pathlib.Path(__file__).parents[2] / "launch"


@pytest.fixture
def submit(stage):
    def run(srun, *words, **environment):
        stage.fake("srun", srun)
        stage.fake("scontrol")
        return stage.run("slurm.sh", *words, SLURM_JOB_ID="17", **environment)

    return run


def test_every_launcher_passes_shellcheck():
    scripts = sorted(LAUNCH.glob("*.sh"))
    assert len(scripts) >= 3
    subprocess.run([pathlib.Path(sys.executable).with_name("shellcheck"), *scripts], check=True)


def test_slurm_reads_the_early_signal_and_the_requeue():
    """sbatch reads directives only up to the first command."""
    header = (LAUNCH / "slurm.sh").read_text().partition("\nset ")[0].splitlines()
    assert {"#SBATCH --signal=TERM@300", "#SBATCH --requeue"} <= set(header)


def test_flags_stay_text(stage, submit, awkward):
    assert submit("", *awkward).returncode == 0
    assert stage.calls("srun") == [[*TRAIN, *awkward]]
    assert not stage.calls("scontrol")


def test_srun_is_told_what_it_would_not_inherit(stage, submit):
    """sbatch sets these two variables. In Slurm 22.05 and 23.02, srun reads only its own flag."""
    submit("", SLURM_CPUS_PER_TASK="9", SLURM_GPUS_PER_TASK="1")
    assert stage.calls("srun") == [["--cpus-per-task=9", "--gpu-bind=none", *TRAIN]]


def test_a_dry_run_prints_the_command_alone(stage, submit, awkward):
    printed = submit("", *awkward, "--dry-run").stdout
    assert stage.words(printed) == ["srun", *TRAIN, *awkward]
    assert not stage.calls("srun")


@pytest.mark.parametrize("status", [75, 143])
def test_a_signalled_run_is_requeued(stage, submit, status):
    assert submit(f"exit {status}").returncode == 0
    assert stage.calls("scontrol") == [["requeue", "17"]]


@pytest.mark.parametrize(
    ("srun", "restarts", "status"),
    [("exit 1", "0", 1), ("kill -TERM $PPID; exit 75", "0", 75), ("exit 75", "100", 75)],
    ids=["failed", "cancelled", "restarted too often"],
)
def test_other_runs_are_not_requeued(stage, submit, srun, restarts, status):
    assert submit(srun, SLURM_RESTART_COUNT=restarts).returncode == status
    assert not stage.calls("scontrol")


def test_outside_slurm_it_says_how_to_submit(stage):
    stage.fake("srun")
    result = stage.run("slurm.sh")
    assert result.returncode == 2
    assert "sbatch" in result.stderr
