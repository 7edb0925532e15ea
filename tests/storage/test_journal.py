import pytest
from etils import epath

from crec_jax.storage.journal import Journal


def test_an_interrupted_run_resumes_and_changed_input_is_redone(tmp_path):
    seen = []

    def double(chunk, stop=None):
        if stop in chunk:
            raise KeyboardInterrupt
        seen.extend(chunk)
        return [2 * item for item in chunk]

    journal = Journal(epath.Path(tmp_path / "work"), chunk_size=2)
    with pytest.raises(KeyboardInterrupt):
        journal.map(lambda chunk: double(chunk, stop=4), [0, 1, 2, 3, 4, 5], "x")
    seen.clear()
    assert journal.map(double, [0, 9, 2, 3, 4, 5], "x") == [0, 18, 4, 6, 8, 10]
    assert seen == [0, 9, 4, 5]
    journal.discard()
    assert not list(tmp_path.iterdir())
