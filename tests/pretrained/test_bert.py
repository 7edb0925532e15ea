import numpy as np
import pytest

from crec_jax.pretrained import bert
from crec_jax.pretrained.hub import HubModel

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_batched_logits_match_transformers_on_the_real_weights(monkeypatch):
    checkpoint = HubModel("google-bert/bert-base-uncased")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    reference = transformers.BertForMaskedLM.from_pretrained(checkpoint.folder).eval()
    # Padded rows, and a last batch that is half empty.
    monkeypatch.setattr(bert, "_TOKENS_PER_BATCH", 24)
    texts = [
        "the [MASK] giraffe on the far left",
        "leftmost donut on a [MASK]",
        "man in a red hat behind a [MASK] car",
    ]
    sentences = [tokenizer(text)["input_ids"] for text in texts]
    positions = [sentence.index(tokenizer.mask_token_id) for sentence in sentences]

    logits = bert.MaskedLanguageModel(checkpoint).logits(sentences, positions)

    with torch.no_grad():
        for row, sentence, position in zip(logits, sentences, positions, strict=True):
            expected = reference(torch.tensor([sentence])).logits[0, position].numpy()
            np.testing.assert_allclose(row, expected, atol=1e-3, rtol=0)
