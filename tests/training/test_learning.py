"""The default recipe, with Muon and two scales, on smaller photos and for fewer steps."""

from crec_jax.config import load_config
from crec_jax.training.loop import train_and_evaluate
from tests import processes

SHORTER = [
    "data.image_size=32",
    "data.holdout=0",
    "model.backbone_widths=16,32,48",
    "model.backbone_depths=1,1",
    "scenes.train=1000",
    "scenes.val=60",
    "train.batch_size=64",
    "train.epochs=1,1",
    "train.num_steps=400",
    "train.log_every=20",
]


def test_it_learns_to_find_and_to_reject_on_unseen_scenes(tmp_path):
    scores = train_and_evaluate(load_config(overrides=SHORTER), tmp_path)["val"]
    rows = processes.metrics(tmp_path)
    print([(round(r["loss_box"], 2), round(r["loss_counterfactual"], 2)) for r in rows])
    # A scene has three to five objects, and the text alone says nothing about the label.
    assert scores["acc_box"] > 50
    assert scores["acc_cls"] > 58
    assert sum(row["loss_box"] for row in rows[-3:]) < 3 * 0.6 * rows[0]["loss_box"]
