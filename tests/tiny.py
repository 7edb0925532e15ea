"""The default config, shrunk until it compiles in seconds. Tests share it, and so its compiles."""

from crec_jax.config import load_config

OVERRIDES = [
    "scenes.train=24",
    "scenes.val=5",
    "scenes.pairs=2",
    "scenes.anchor_share=0",
    "data.holdout=0.45",
    "data.image_size=16",
    "model.backbone_widths=4,8",
    "model.backbone_depths=0",
    "model.scales=1",
    "model.word_width=4",
    "model.text_width=8",
    "model.width=8",
    "model.counterfactual_hidden=8",
    "model.word_evidence=False",
    "optimizer.name=adam",
    "optimizer.learning_rate=4e-3",
    "optimizer.weight_decay=0",
    "train.epochs=1,1",
    "train.num_steps=8",
    "train.batch_size=16",
    "train.queries_per_photo=4",
    "train.log_every=1",
    "train.checkpoint_every=3",
    "eval.photos_per_device=2",
    "eval.queries_per_device=3",
]
FLAGS = [f"--config.{override}" for override in OVERRIDES]


def config(*overrides):
    return load_config(overrides=[*OVERRIDES, *overrides])
