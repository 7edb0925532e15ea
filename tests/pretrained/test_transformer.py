import jax
import numpy as np
import pytest

from crec_jax.pretrained.transformer import attend

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("keys", [7, 450])  # A CPU takes a long row's heads one at a time.
def test_attention_matches_pytorchs(keys):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2, count, 12), np.float32) for count in (5, keys, keys)]
    by_head = (torch.tensor(x).unflatten(2, (3, 4)).transpose(1, 2) for x in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2)
    found = jax.jit(attend, static_argnums=3)(*inputs, 3)
    np.testing.assert_allclose(found, expected.flatten(2), atol=1e-5)
