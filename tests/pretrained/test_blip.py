"""BLIP in Flax against transformers, on a small model with random weights."""

import numpy as np
import pytest
from PIL import Image

from crec_jax.pretrained.blip import Blip
from crec_jax.pretrained.hub import HubModel
from tests import lvlm

# More questions and more tokens than one pack holds, of many lengths.
QUESTIONS = [f"is there a {'red ' * n}{noun}?" for n in range(6) for noun in ("dog", "cat")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip")
    return folder, *lvlm.save_blip(folder)


@pytest.mark.parametrize("side", [48, 32])
def test_the_logits_and_the_answer_are_those_of_transformers(reference, side):
    folder, model, tokenizer = reference
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 70, 3), np.uint8))

    def generate(question, length):
        return model.generate(
            tokenizer(question, return_tensors="pt").input_ids,
            lvlm.blip_pixels(image, side),
            interpolate_pos_encoding=True,
            max_new_tokens=length,
            output_logits=True,
            return_dict_in_generate=True,
        )

    blip, choices = Blip(HubModel(str(folder)), side), ["yes", "no", "dog"]
    ids, encoded = list(map(lvlm.BLIP_WORDS.index, choices)), blip.encode(image)
    wanted = np.array([generate(question, 1).logits[0][0, ids] for question in QUESTIONS])
    assert np.ptp(wanted, axis=0).min() > 0.01
    np.testing.assert_allclose(blip.answer_logits(encoded, QUESTIONS, choices), wanted, atol=1e-4)
    written = (generate(question, 8).sequences[0, 1:] for question in QUESTIONS)
    answers = [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
    assert any(answers)
    assert [blip.answer(encoded, question) for question in QUESTIONS] == answers
