"""Every default, and the presets: `--config=configs/crec.py[:PRESET]`."""

from typing import Any

from ml_collections import ConfigDict

# A folder, or a hub name with an optional revision.
OWLVIT = "google/owlvit-base-patch32@cbc355fb364588351c5d51c7f74465e8e7ec6f72"


def get_config(preset: str = "") -> ConfigDict:
    """Returns the defaults, which train a small model on the built-in scenes, or a preset."""
    presets = {
        "": lambda config: None,
        "scenes_long": scenes_long,
        "small": small,
        "pretrained": pretrained,
        "pretrained_tuned": pretrained_tuned,
        "refcoco": paper,
        "refcoco+": paper,
        "refcocog": paper,
        "photos": photos,
        "lvlm": lvlm,
    }
    if preset not in presets:
        raise ValueError(f"No preset {preset!r}; choose from {', '.join(filter(None, presets))}.")
    config = defaults()
    config.preset = preset
    presets[preset](config)
    return config.lock()


def get_sweep(name: str) -> list[dict[str, Any]]:
    """Returns each run's changed keys for `sweep --sweep=NAME`. The paper's setting is first."""
    sweeps: dict[str, list[dict[str, Any]]] = {
        "table7": [
            {},
            {"model.fusion": "text_only"},
            {"loss.contrastive_weight": 0.0},
            {"train.counterfactuals": False},
        ],
        "table8": [
            {"model.fusion": x} for x in ("parallel", "text_only", "text_first", "attribute_first")
        ],
        "table9": [{"loss.temperature": x} for x in (0.2, 0.05, 0.1, 0.5)],
        "figure5": [
            {},
            *[{"model.alpha_counterfactual": x} for x in (0.0, 0.5, 0.75, 1.0)],
            *[{"model.alpha_box": x} for x in (0.0, 0.25, 0.5, 0.75)],
        ],
    }
    if name not in sweeps:
        raise ValueError(f"No sweep {name!r}; choose from {', '.join(sweeps)}, or give KEY=A,B.")
    return sweeps[name]


def defaults() -> ConfigDict:
    """A small C-REC on the built-in scenes."""
    config = ConfigDict()
    config.preset = ""
    config.family = "grid"  # "grid" is the paper's network; "photos" a head on frozen encoders.
    config.seed = 0
    config.init_from = ""  # A workdir whose best weights start a new run, or "shipped".
    config.dtype = "auto"  # "auto" computes in bfloat16 on accelerators and float32 on a CPU.

    config.data = data = ConfigDict()
    data.annotations = ()  # Set by --annotations.
    data.images = ""  # Set by --images.
    data.columns = ""  # Set by --columns.
    data.train_split = "train"
    # The share of training photos held out to pick the best checkpoint and to calibrate it.
    data.holdout = 0.03
    # With `init_from` and no split to evaluate, this share of the photos becomes the split "test".
    data.test_share = 0.0
    data.image_size = 64
    data.max_words = 8
    data.min_scale = 0.9  # Training shrinks each photo by a factor between this and 1.
    data.flip = True
    data.negatives = 1  # The contrastive loss's negatives for each true query.
    data.workers = 0  # Loader processes on each host; with 0, threads load the batches.

    config.scenes = scenes = ConfigDict()
    scenes.train = 6000  # With 0, --annotations is required.
    scenes.val = 500
    scenes.pairs = 8  # Counterfactual pairs on each scene.
    scenes.anchor_share = 0.2  # The share of training pairs that edit the anchor object.
    scenes.seed = 0

    config.model = model = ConfigDict()
    model.backbone = "cspdarknet"  # A file in crec_jax/models/backbones; see docs/extending.md.
    model.backbone_widths = (16, 32, 48, 64)  # The stem, then each stage; each halves the map.
    model.backbone_depths = (1, 1, 1)
    model.scales = 2  # How many of the last stages are fused with the query: the paper's K.
    model.backbone_weights = ""  # cspdarknet_coco.pth or .safetensors; for "owlvit", a hub name.
    model.freeze_backbone = False  # CSPDarkNet's last CSP block and SPPF train all the same.
    model.cache_features = False  # Runs a frozen "owlvit" once for each photo, not in every step.
    model.feature_dropout = 0.0  # Dropout on the embeddings that "owlvit" gives.
    model.word_vectors = "learned"  # Or frozen: a GloVe text file, "bert" or "owlvit".
    model.word_width = 32  # The width of learned vectors; frozen ones have their own.
    model.text_width = 32
    model.text_heads = 2
    model.dropout = 0.0
    model.width = 32
    model.attention = "release"  # As in the authors' code; "paper" follows Eq. 2-4 exactly.
    model.attention_dropout = 0.0  # Dropout on the collecting and diffusing attention weights.
    model.fusion = "parallel"  # A file in crec_jax/models/fusions: one of Table 8's methods.
    model.alpha_box = 1.0  # Eq. 5: the weight of the query's branch, for each head.
    model.alpha_counterfactual = 0.25
    model.counterfactual_hidden = 64
    # The paper has none of the next three.
    model.word_evidence = True  # Also matches each word against the whole photo.
    model.detector_evidence = False  # Gives the counterfactual head OWL-ViT's score for each word.
    model.word_head = False  # Predicts the wrong word behind a stop-gradient.

    config.loss = loss = ConfigDict()
    loss.counterfactual_weight = 2.0
    loss.contrastive_weight = 2.0
    loss.temperature = 0.2  # The contrastive loss's tau.
    loss.word_weight = 2.0  # The loss for finding the edited word, which the paper lacks.

    config.binding = binding = ConfigDict()  # TransBind's module; see docs/binding.md.
    binding.kind = "none"  # The paper's is "full"; the page lists variants and ablations.
    binding.slots = 7
    binding.iterations = 3
    binding.hidden = 512  # The width of the MLP that makes the three queries.
    binding.width = 32  # The width of a slot and of each query.
    binding.invariance_weight = 0.0
    binding.change_weight = 0.0
    binding.margin = 0.5  # How far an edit should move its stream, scaled to unit length.

    config.optimizer = optimizer = ConfigDict()
    optimizer.name = "muon"  # For hidden layers, with Adam for the rest. Or "adam" for all.
    optimizer.learning_rate = 1e-2
    optimizer.rate_multipliers = ()  # Factors on it for parts of the model: ("backbone=0.1",).
    optimizer.beta1 = 0.9
    optimizer.beta2 = 0.98
    optimizer.epsilon = 1e-9
    optimizer.weight_decay = 0.05
    optimizer.clip_norm = 0.15
    optimizer.ema_decay = 0.9997
    # The schedule runs once in each stage. Its times are shares of that stage.
    optimizer.warmup = 3 / 40
    optimizer.schedule = "cosine"  # Or "steps", which uses the next two.
    optimizer.decay_at = (30 / 40, 35 / 40, 37 / 40)
    optimizer.decay_factor = 0.2

    config.train = train = ConfigDict()
    train.epochs = (1.0, 3.0)  # On true queries, then on pairs.
    train.num_steps = 2000  # Over both stages, in the epochs' proportion; 0 goes by the epochs.
    train.min_steps = 0  # The least length when it goes by the epochs, for small data sets.
    train.batch_size = 128  # Queries, over all devices of all hosts.
    train.queries_per_photo = 8
    train.batch_norm = "global"  # Or "device": each device's own statistics, and no all-reduce.
    train.counterfactuals = True  # False is Table 7's "no C-Train".
    train.log_every = 50
    train.checkpoint_every = 500  # Each checkpoint is scored on the held-out photos.
    train.keep_checkpoints = 3
    train.profile_steps = 0  # Traces this many steps into the workdir, for TensorBoard or Perfetto.

    config.eval = evaluation = ConfigDict()
    evaluation.photos_per_device = 16
    evaluation.queries_per_device = 128
    return config


def scenes_long(config: ConfigDict) -> None:
    """A wider model, more scenes and more steps."""
    config.scenes.train = 12000
    config.data.holdout = 0.02
    config.model.update(width=48, text_width=48)
    config.train.update(epochs=(1.0, 9.0), num_steps=4000, checkpoint_every=1000)


def without_scenes(config: ConfigDict) -> None:
    """Turns the scenes off, and with them `word_evidence`, which the paper lacks."""
    config.scenes.update(train=0, anchor_share=0.0)
    config.model.word_evidence = False


def real_photos(config: ConfigDict) -> None:
    """Sets what every preset for real data shares."""
    without_scenes(config)
    config.data.update(max_words=15, test_share=0.2)
    config.model.scales = 3
    config.train.epochs = (40.0, 20.0)
    config.train.num_steps = 0


def small(config: ConfigDict) -> None:
    """The paper's architecture, scaled to train from scratch on a CPU."""
    real_photos(config)
    config.data.update(image_size=128, min_scale=0.8, holdout=0.05)
    config.model.update(backbone_widths=(8, 16, 32, 64, 96), backbone_depths=(1, 1, 1, 1))
    config.model.update(word_width=64, width=48, dropout=0.1)
    config.optimizer.learning_rate = 5e-3
    config.train.update(epochs=(20.0, 2.0), batch_size=64)


def pretrained(config: ConfigDict) -> None:
    """The paper's network on a frozen OWL-ViT, which downloads by name and is cached."""
    real_photos(config)
    config.data.update(image_size=512, min_scale=1.0, holdout=0.04)
    config.model.update(
        backbone="owlvit",
        backbone_weights=OWLVIT,
        freeze_backbone=True,
        cache_features=True,
        feature_dropout=0.3,
        scales=2,
        word_vectors="owlvit",
        text_width=64,
        text_heads=4,
        dropout=0.1,
        attention_dropout=0.1,
        width=64,
        word_evidence=True,
        detector_evidence=True,
    )
    config.optimizer.update(learning_rate=5e-3, weight_decay=0.1)
    config.train.update(epochs=(56.0, 6.0), checkpoint_every=1000)
    config.eval.update(photos_per_device=8, queries_per_device=32)


def pretrained_tuned(config: ConfigDict) -> None:
    """The same for an accelerator: OWL-ViT is fine-tuned on augmented photos."""
    pretrained(config)
    config.data.update(min_scale=0.7, workers=8)
    config.model.update(freeze_backbone=False, cache_features=False)
    # Muon's work on OWL-ViT's matrices would be several times that of the model itself.
    config.optimizer.update(name="adam", learning_rate=2e-3, rate_multipliers=("backbone=0.005",))


def paper(config: ConfigDict) -> None:
    """The paper's model and recipe."""
    real_photos(config)
    config.data.update(image_size=416, min_scale=224 / 416, holdout=0.02, workers=8)
    config.model.update(
        backbone_widths=(64, 128, 256, 512, 1024),
        backbone_depths=(3, 6, 9, 3),
        backbone_weights="cspdarknet_coco.pth",
        freeze_backbone=True,
        word_vectors="glove.840B.300d.txt",
        text_width=512,
        text_heads=8,
        dropout=0.1,
        attention_dropout=0.1,
        width=512,
        word_head=True,
    )
    config.loss.word_weight = 0.0
    config.optimizer.update(name="adam", learning_rate=1e-4, weight_decay=0.0, schedule="steps")
    config.train.update(batch_size=32, queries_per_photo=2, log_every=100, checkpoint_every=2000)
    config.eval.update(photos_per_device=4, queries_per_device=4)


def photos(config: ConfigDict) -> None:
    """Frozen pretrained encoders under a small trained head."""
    real_photos(config)
    config.family = "photos"
    config.photos = head = ConfigDict()  # In place of `config.model`.
    head.owlvit = OWLVIT
    head.siglip = "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
    # Answers yes-or-no questions about a crop of the chosen box.
    head.verifier = "Salesforce/blip-vqa-base@787b3d35d57e49572baabd22884b3d5a05acf072"
    # Reads text in the photo. It is downloaded only when a query needs it.
    head.reader = "HuggingFaceTB/SmolVLM-500M-Instruct@753c1752602b5e739af7a7fa6947a635051897a3"
    head.image_side = 704  # The side of OWL-ViT's input, in pixels.
    head.num_candidates = 20  # The likeliest objects, whatever the query.
    head.num_proposals = 16  # Further candidates, found for each query.
    head.training_words = 14  # Training cuts its queries here, to save time.
    head.num_heads = 1  # The ensemble's size. With `init_from`, it is the parent's.
    head.width = 96
    head.pair_width = 32  # The width of the features of each word and candidate.
    head.num_layers = 2
    head.dropout = 0.5  # Dropout on a candidate's frozen features.
    head.word_dropout = 0.1
    head.alpha = 0.25  # Eq. 5, for the counterfactual head.
    config.data.update(holdout=0.05, max_words=40)
    config.loss.update(counterfactual_weight=0.5, contrastive_weight=0.2, word_weight=1.0)
    config.optimizer.update(learning_rate=3e-3, weight_decay=0.1, clip_norm=1.0)
    config.train.update(epochs=(10.0, 3.0), batch_size=64, checkpoint_every=2000, log_every=200)
    config.train.min_steps = 300
    config.eval.update(photos_per_device=4, queries_per_device=32)


def lvlm(config: ConfigDict) -> None:
    """The binding module in a frozen LVLM. `--annotations` is a suite from `pairs`."""
    config.family = "lvlm"
    without_scenes(config)
    config.lvlm = host = ConfigDict()  # In place of `config.model` and `config.loss`.
    host.model = "HuggingFaceTB/SmolVLM-256M-Instruct"  # Or "Salesforce/blip-vqa-base".
    host.layer = 28  # The module precedes this layer of SmolVLM's decoder or BLIP's encoder.
    host.image_side = 0  # The side of BLIP's images in pixels; 0 is the model's own.
    config.binding.update(kind="full", width=64)
    config.optimizer.update(name="adam", learning_rate=1e-3, weight_decay=0.0, clip_norm=1.0)
    config.train.update(epochs=(0.0, 2.0), num_steps=0, batch_size=16, queries_per_photo=2)
