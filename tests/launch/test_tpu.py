"""The fake gcloud runs each remote command through a shell in a folder, as ssh would."""

import os
import signal
import subprocess
import time

import pytest

TPU = ["--name=pod", "--zone", "z-1", "--workdir=gs://bucket/runs/a b/", "--pause=0"]
SPOT = ["--accelerator=v4-32", "--runtime=base"]
TRAIN = ["-m", "crec_jax.main", "train", "--distributed", "--workdir=gs://bucket/runs/a b"]

GCLOUD = """
home=$STAGE/worker
if [[ $1 == storage ]]; then exec touch "${3##*/}"; fi
case $4 in
  list) echo 'pod-2 READY'; [[ ! -e $STAGE/state ]] || echo "pod $(<"$STAGE/state")" ;;
  create) mkdir "$home"; echo READY >"$STAGE/state" ;;
  delete) rm -r "$home" "$STAGE/state" ;;
  scp) cp "$5" "$home/${6#pod:}" ;;
  ssh) cd "$home" && HOME=$home exec bash -c "${7#--command=}" ;;
esac
"""
PYTHON = """
if [[ $2 == venv ]]; then mkdir -p .venv/bin; cp "$0" .venv/bin; cp "$0" .venv/bin/pip; fi
[[ $2 == crec_jax.main ]] || exit 0
echo "$JAX_COMPILATION_CACHE_DIR" >>"$STAGE/runs"
case $(wc -l <"$STAGE/runs") in
RUNS
esac
"""


@pytest.fixture
def pod(stage):
    """Gives the fake Python what to do in its first run, its second, and so on."""

    def prepare(*runs, state=None):
        cases = "".join(f"{number}) {run} ;;\n" for number, run in enumerate(runs, 1))
        stage.fake("spare/python", PYTHON.replace("RUNS\n", cases))
        stage.fake("spare/uv", '[[ $2 != find ]] || echo "$STAGE/bin/spare/python"')
        stage.fake("python3", 'mkdir -p .uv/bin && cp "$STAGE/bin/spare/uv" .uv/bin')
        stage.fake("gcloud", GCLOUD)
        if state:
            (stage.folder / "worker").mkdir()
            (stage.folder / "state").write_text(state)

    return prepare


def runs(stage, module="crec_jax.main"):
    return [call for call in stage.calls("python") if call[1] == module]


def verbs(stage):
    return [call[3] for call in stage.calls("gcloud") if call[0] == "compute" and call[3] != "list"]


def test_flags_stay_text_through_ssh(stage, pod, awkward):
    pod("echo trained", state="READY")
    result = stage.run(
        "tpu.sh", *TPU, "--project=p", "--fetch=gs://b/it's $(touch hit)", "--", *awkward
    )
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert runs(stage) == [[*TRAIN, *awkward]]
    assert (stage.folder / "runs").read_text() == "gs://bucket/runs/xla-cache\n"
    code = stage.folder / "worker" / "crec_jax"
    for name in ("it's $(touch hit)", "crec_jax/main.py", "configs/crec.py", "setup.cfg"):
        assert (code / name).exists()
    for call in stage.calls("gcloud"):
        if call[0] == "compute":
            assert call[-2:] == ["--zone=z-1", "--project=p"]
            assert call[3] == "list" or "--worker=all" in call


def test_a_dry_run_prints_commands_that_work(stage, pod, awkward):
    pod()
    printed = stage.run("tpu.sh", "--dry-run", *TPU, *SPOT, "--", *awkward).stdout
    assert not stage.calls("gcloud")
    commands = [stage.words(line) for line in printed.splitlines()]
    assert [command[4] for command in commands] == ["create", "scp", "ssh", "ssh"]
    remote = stage.words(commands[-1][7].removeprefix("--command="))
    assert remote[4:] == [TRAIN[-1], *awkward]


def test_a_preempted_tpu_is_replaced_and_the_same_command_runs_again(stage, pod):
    pod('echo PREEMPTED >"$STAGE/state"; exit 134', "exit 0")
    assert stage.run("tpu.sh", *TPU, *SPOT).returncode == 0
    once = ["create", "scp", "ssh", "ssh"]
    assert verbs(stage) == [*once, "delete", *once]
    assert runs(stage) == [TRAIN, TRAIN]


def test_set_up_can_be_repeated(stage, pod):
    pod("exit 75", "exit 255", "exit 0", state="READY")
    assert stage.run("tpu.sh", *TPU, "--fetch=gs://b/weights").returncode == 0
    assert runs(stage) == [TRAIN] * 3
    assert len(stage.calls("python3")) == 1
    assert len(runs(stage, "venv")) == 1
    assert [call[-1] for call in runs(stage, "pip")] == [".[tpu]"]
    assert sum(call[0] == "storage" for call in stage.calls("gcloud")) == 1


def test_a_failure_on_a_healthy_tpu_is_final(stage, pod):
    pod("exit 1", state="READY")
    assert stage.run("tpu.sh", *TPU, *SPOT).returncode == 1
    assert verbs(stage) == ["scp", "ssh", "ssh"]


def test_restarts_are_limited(stage, pod):
    pod(*["exit 75"] * 3, state="READY")
    assert stage.run("tpu.sh", *TPU, "--max-restarts=1").returncode == 75
    assert len(runs(stage)) == 2


def test_a_tpu_that_cannot_be_made_again_is_not_deleted(stage, pod):
    pod(state="PREEMPTED")
    result = stage.run("tpu.sh", *TPU)
    assert (result.returncode, verbs(stage)) == (2, [])
    assert "PREEMPTED. Give --accelerator" in result.stderr


def test_ctrl_c_lets_the_workers_save(stage, pod, pytestconfig):
    # A remote run gets no Ctrl-C: only the connection ends.
    saves = """trap 'touch "$STAGE/saved"; exit 75' TERM; touch "$STAGE/started" """
    pod(f"{saves}; for _ in {{1..6000}}; do sleep 0.1; done", state="READY")
    stage.fake("gcloud", GCLOUD.replace("exec bash -c", "exec setsid --fork --wait bash -c"))
    with subprocess.Popen(
        [pytestconfig.rootpath / "launch/tpu.sh", *TPU],
        env=stage.environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        while not (stage.folder / "started").exists() and launcher.poll() is None:
            time.sleep(0.05)
        os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.returncode == 130
    assert (stage.folder / "saved").exists()
    assert len(runs(stage)) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--name=pod"], "are required"),
        ([*TPU, "--workdir=runs/a"], "expected gs://BUCKET/RUN"),
        ([*TPU, "--workdir=gs://bucket/"], "expected gs://BUCKET/RUN"),
        ([*TPU, "--accelerator=v4-8"], "go together"),
        ([*TPU, "--config=configs/crec.py"], "go after --"),
        ([*TPU, "--project"], "needs a value"),
        ([*TPU, "--project", "--dry-run"], "needs a value"),
        ([*TPU, "--max-restarts=a[$(touch hit)]"], "whole numbers"),
        ([*TPU, "--", "--workdir=other"], "once"),
    ],
)
def test_mistakes_are_refused_before_gcloud_runs(stage, pod, words, message):
    pod()
    result = stage.run("tpu.sh", *words)
    assert result.returncode == 2
    assert message in result.stderr
    assert not stage.calls("gcloud")
