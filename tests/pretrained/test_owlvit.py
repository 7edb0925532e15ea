import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from skimage import data

from crec_jax.pretrained import owlvit
from crec_jax.pretrained.hub import HubModel
from input_pipeline.errors import InputError

torch = pytest.importorskip("torch")

TOWER = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def random_model(image_size):
    config = transformers.OwlViTConfig(
        text_config=TOWER | {"hidden_size": 8, "vocab_size": 50, "max_position_embeddings": 8},
        vision_config=TOWER | {"hidden_size": 12, "image_size": image_size, "patch_size": 4},
        projection_dim=8,
    )
    torch.manual_seed(0)
    model = transformers.OwlViTForObjectDetection(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # Zero biases and unit scales would hide a mix-up.
        parameter.normal_(0, 0.3)
    return model


def reference(model, pixels, ids):
    """Boxes and logits of one photo."""
    values = (pixels / 255 - transformers.utils.constants.OPENAI_CLIP_MEAN) / np.array(
        transformers.utils.constants.OPENAI_CLIP_STD
    )
    with torch.no_grad():
        found = model(torch.tensor(ids), torch.tensor(values).float().permute(0, 3, 1, 2))
    centre, size = np.split(found.pred_boxes.numpy(), 2, -1)
    return np.concatenate([centre - size / 2, centre + size / 2], -1), found.logits.numpy()


def ours(checkpoint, pixels, ids):
    detector, variables = owlvit.load_detector(checkpoint)
    found = jax.jit(detector.apply)(variables, pixels)
    tower, variables = owlvit.load_text_tower(checkpoint)
    return found.boxes, found.logits(jax.jit(tower.apply)(variables, ids))


def corner_of(model, grid, side):
    """Cuts transformers' model down to the top left `side` x `side` patches."""
    keep = (np.arange(side)[:, None] * grid + np.arange(side)).ravel()
    embeddings = model.owlvit.vision_model.embeddings
    embeddings.position_ids = torch.tensor([[0, *(keep + 1)]])
    model.box_bias = model.box_bias[keep]
    model.num_patches_height = model.num_patches_width = side


@pytest.mark.parametrize("side", [4, 3])
def test_matches_transformers_on_the_whole_grid_and_on_a_corner(tmp_path, side):
    model = random_model(image_size=16)
    model.save_pretrained(tmp_path)
    corner_of(model, 4, side)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4 * side, 4 * side, 3), np.uint8)
    ids = np.array([[48, 3, 7, 49, 0], [48, 9, 49, 0, 0]])
    boxes, logits = ours(HubModel(str(tmp_path)), pixels, ids)
    expected_boxes, expected_logits = reference(model, pixels, ids)
    np.testing.assert_allclose(boxes, expected_boxes * 4 / side, atol=1e-5)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)


def test_published_weights_and_tokenizer_match_transformers():
    checkpoint = HubModel("google/owlvit-base-patch32")
    texts = ["face", "skateboarder", "2nd cup", "猫"]
    ids = owlvit.tokenize(owlvit.load_tokenizer(checkpoint), texts, 6)
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)(texts)["input_ids"]
    assert [list(row[: row.argmax() + 1]) for row in ids] == expected

    model = transformers.OwlViTForObjectDetection.from_pretrained(checkpoint.folder).eval()
    corner_of(model, 24, 4)
    pixels = data.astronaut()[None, ::4, ::4]
    boxes, logits = ours(checkpoint, pixels, ids)
    expected_boxes, expected_logits = reference(model, pixels, ids)
    np.testing.assert_allclose(boxes, expected_boxes * 6, atol=1e-3)
    np.testing.assert_allclose(logits, expected_logits, atol=5e-3)

    detector, variables = owlvit.load_detector(checkpoint, jnp.bfloat16)
    rounded = jax.jit(detector.apply)(variables, pixels).boxes
    assert 0 < np.median(np.abs(rounded - boxes)) < 2e-3


def test_a_folder_of_something_else_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"config\.json and model\.safetensors"):
        HubModel(str(tmp_path))
    random_model(16).owlvit.save_pretrained(tmp_path)  # Without the detection heads.
    with pytest.raises(InputError, match="has no weight"):
        owlvit.load_detector(HubModel(str(tmp_path)))
    with pytest.raises(InputError, match=r"has no vocab\.json"):
        owlvit.load_tokenizer(HubModel(str(tmp_path)))
    with pytest.raises(InputError, match="expected a 'siglip'"):
        HubModel(str(tmp_path)).expect("siglip")


def test_the_revision_of_a_folder_follows_its_weights(tmp_path):
    for name, size in [("a", 16), ("b", 16), ("c", 8)]:
        random_model(size).save_pretrained(tmp_path / name)
    a, b, c = (HubModel(str(tmp_path / name)).revision for name in "abc")
    assert a == b != c
