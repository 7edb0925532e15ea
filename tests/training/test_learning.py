"""The default recipe, with Muon and two scales, on a quarter of its samples."""

from crec_jax.config import load_config
from crec_jax.training.loop import train_and_evaluate
from tests import processes

SHORTER = [
    "data.holdout=0",
    "scenes.train=2000",
    "scenes.val=60",
    "train.batch_size=64",
    "train.epochs=1,2",
    "train.num_steps=900",
    "train.log_every=40",
]


def test_it_learns_to_find_what_a_query_names_in_unseen_scenes(tmp_path):
    scores = train_and_evaluate(load_config(overrides=SHORTER), tmp_path)["val"]
    losses = [row["loss_box"] for row in processes.metrics(tmp_path)]
    # A scene has at least three objects, so perfect boxes without the words stay under 34.
    assert scores["acc_box"] > 50
    assert sum(losses[-3:]) < 0.8 * sum(losses[:3])
