"""The command runs in processes of its own, since JAX fixes its devices when it starts."""

import importlib.util
import json
import subprocess
import sys

import pytest

from crec_jax.main import main
from tests import lvlm, tiny

SCRIPT = """
import json, sys
from crec_jax.main import main
sys.exit(any(main(["benchmark", *flags]) for flags in json.loads(sys.argv[1])))
"""
# refcoco+ and refcocog are refcoco under other names.
PRESETS = ("", "scenes_long", "small", "refcoco", "photos", "lvlm")
PRESETS += ("pretrained", "pretrained_tuned")


def reports_of(folder, runs):
    """Runs `benchmark` with each list of flags. Gives the reports under the same keys."""
    files = {key: folder / f"{number}.json" for number, key in enumerate(runs)}
    commands = [[*runs[key], f"--output={file}"] for key, file in files.items()]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(commands)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Share in float32") == len(runs)
    return {key: json.loads(file.read_text()) for key, file in files.items()}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowered")
    lvlm.save(folder / "model")
    more = {"lvlm": [f"--config.lvlm.model={folder / 'model'}", "--config.lvlm.layer=1"]}
    runs = {
        (preset, platform): [
            f"--config=configs/crec.py:{preset}",
            f"--lower-for={platform}",
            "--devices=8",
            *more.get(preset, []),
        ]
        for preset in PRESETS
        for platform in ("tpu", "cuda")
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CREC_CACHE", str(folder / "cache"))
        return reports_of(folder, runs)


def test_no_preset_is_left_out():
    from crec_jax.config import flat_config, load_packaged
    from crec_jax.errors import InputError

    with pytest.raises((InputError, ValueError), match="choose from") as error:
        load_packaged("none")
    named = str(error.value).partition("choose from ")[2].rstrip(".").split(", ")
    lowered = [flat_config(load_packaged(name)) | {"preset": ""} for name in PRESETS]
    assert all(flat_config(load_packaged(name)) | {"preset": ""} in lowered for name in named)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_lowers_for_8_devices(reports, preset, platform):
    report = reports[preset, platform]
    train = report["programs"]["train"]
    assert (report["device"], report["dtype"]) == (platform, "bfloat16")
    assert train["queries"] * 8 == report["batch_size"]
    assert 0 < train["collectives"]["bytes"] < train["state_bytes"] / 3
    if preset != "lvlm":
        assert report["programs"]["evaluate"]["collectives"]["arrays"] == 0


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_papers_model_costs_what_its_sizes_say(reports, platform):
    """It has 25.8 million trained weights, 14.0 million frozen ones, and 10,001 words of 300."""
    train, evaluate = reports["refcoco", platform]["programs"].values()
    assert evaluate["state_bytes"] == pytest.approx(4 * (25.8 + 14.0 + 3.0) * 1e6, rel=0.01)
    assert train["state_bytes"] == pytest.approx((16 * 25.8 + 4 * 17.0) * 1e6, rel=0.01)
    assert train["collectives"]["bytes"] == pytest.approx(4 * 25.8e6, rel=0.01)
    assert train["batch_bytes"] == pytest.approx(2 * 416 * 416 * 3, rel=0.01)
    # The release counts 42 GFLOP a query, of which it throws 2.8 away.
    assert 35e9 < evaluate["flops"] / evaluate["queries"] < 39.2e9
    assert max(train["float32_share"], evaluate["float32_share"]) < 0.01


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the cuda extra")
def test_the_steps_compile_for_cards(tmp_path):
    flags = ["--config=configs/crec.py", *tiny.FLAGS, "--devices=2"]
    runs = {card: [*flags, f"--card={card}"] for card in ("T4", "A100", "H100")}
    runs["huge"] = [*runs["T4"], "--config.data.image_size=4096", "--config.train.batch_size=128"]
    runs["paper"] = ["--config=configs/crec.py:refcoco", "--devices=2", "--card=A100"]
    reports = reports_of(tmp_path, runs)
    dtypes = [reports[card]["dtype"] for card in runs]
    assert dtypes == ["float32", "bfloat16", "bfloat16", "float32", "bfloat16"]
    for card, report in reports.items():
        train = report["programs"]["train"]
        compiled, collectives = train["compiled"], train["collectives"]
        assert compiled["fits"] == (card != "huge")
        assert compiled["total_bytes"] > train["state_bytes"] + train["batch_bytes"]
        assert collectives["in_sequence"] <= compiled["all_reduces"] <= collectives["arrays"]
        assert compiled["kernels"] > compiled["all_reduces"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lower-for=tpu", "--card=t4"], "goes with --lower-for=cuda"),
        (["--devices=8"], "goes with --lower-for"),
        (["--lower-for=tpu", "--only=train"], "times nothing"),
        (["--lower-for=tpu", "--devices=0"], "from 1 to 512"),
        (["--lower-for=tpu", "--devices=100000"], "from 1 to 512"),
    ],
)
def test_flags_that_make_no_sense(capsys, flags, message):
    assert main(["benchmark", *flags]) == 1
    assert message in capsys.readouterr().err
