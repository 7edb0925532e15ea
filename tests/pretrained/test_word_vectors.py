import numpy as np
import pytest
import transformers

from crec_jax.pretrained import hub, word_vectors
from input_pipeline.errors import InputError

GLOVE = ", 9 9\nthe 1 2\nThe 7 7\nat name@host 5 5\ncat 3 -4e-1\n"


@pytest.mark.parametrize("content", [GLOVE, "\ufeff" + GLOVE.replace("\n", "\r\n") + "\r\n"])
def test_glove_gives_plain_words_their_vectors(content, tmp_path):
    (tmp_path / "glove.txt").write_bytes(content.encode())
    vectors = word_vectors.read_word_vectors(str(tmp_path / "glove.txt"), ["cat", "unheard"])
    assert list(vectors) == ["the", "cat"]
    np.testing.assert_allclose(list(vectors.values()), [[1, 2], [3, -0.4]])


def test_rare_words_are_kept_only_if_the_data_has_them(tmp_path, monkeypatch):
    monkeypatch.setattr(word_vectors, "COMMON_WORDS", 1)
    (tmp_path / "glove.txt").write_text("the 1 2\ndog 3 4\ncat 5 6\n")
    assert list(word_vectors.read_word_vectors(str(tmp_path / "glove.txt"), ["cat"])) == [
        "the",
        "cat",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [("the 1 2\ncat 3\n", "line 2"), ("the 1 2\ncat 3 x\n", "line 2"), ("", "not a GloVe")],
)
def test_a_broken_glove_file_is_refused(content, message, tmp_path):
    (tmp_path / "glove.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        word_vectors.read_word_vectors(str(tmp_path / "glove.txt"), ["cat"])


def test_a_word_of_several_bert_pieces_gets_their_mean():
    vectors = word_vectors.read_word_vectors("bert", ["leftmost"])
    checkpoint = hub.HubModel(word_vectors.BERT)
    table = np.asarray(checkpoint.tensor("bert.embeddings.word_embeddings.weight"))
    table = table / table.std()
    left, most = 2187, 11800  # The lines of "left" and "##most" in BERT's vocab.txt.
    np.testing.assert_allclose(vectors["left"], table[left], atol=1e-5)
    np.testing.assert_allclose(vectors["leftmost"], (table[left] + table[most]) / 2, atol=1e-5)


def test_owlvit_gives_each_word_its_text_embedding(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("CREC_CACHE", str(tmp_path))
    monkeypatch.setattr(word_vectors, "COMMON_WORDS", 2)
    vectors = word_vectors.read_word_vectors("owlvit", ["cat", "leftmost", "red"])
    assert list(vectors)[:3] == ["cat", "leftmost", "red"]
    assert len(vectors) == 5
    folder = hub.HubModel.named(word_vectors.OWLVIT).folder
    model = transformers.OwlViTForObjectDetection.from_pretrained(folder).owlvit.eval()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(list(vectors))["input_ids"]
    with torch.no_grad():
        pooled = [model.text_model(torch.tensor([row])).pooler_output for row in ids]
        table = torch.nn.functional.normalize(model.text_projection(torch.cat(pooled))).numpy()
    table -= table.mean(0)
    np.testing.assert_allclose(list(vectors.values()), table / table.std(), atol=1e-2)
    monkeypatch.delattr(word_vectors, "_embed_words")  # The second time, it isn't needed.
    again = word_vectors.read_word_vectors("owlvit", ["cat", "leftmost", "red"])
    np.testing.assert_array_equal(again["red"], vectors["red"])
