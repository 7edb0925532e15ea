import pathlib

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crec_jax.models.heads import decode_grid
from crec_jax.models.localization import assign_cells, grid_loss, overlaps
from input_pipeline import boxes

RELEASE = np.load(pathlib.Path(__file__).parent.parent / "parity" / "box_loss.npz")


def test_assignment_loss_and_gradient_match_the_release():
    centre, size = np.split(RELEASE["box_cxcywh"], 2, -1)
    target = np.concatenate([centre - size / 2, centre + size / 2], -1)
    has_box = ~RELEASE["is_counterfactual"]

    def loss(raw):
        predicted, logits, cells = decode_grid(raw, 32)
        sums, counts = grid_loss(predicted, logits, cells, target, has_box)
        return sums.sum() / counts.sum(), assign_cells(predicted, cells, target, has_box)

    (value, assigned), grad = jax.jit(jax.value_and_grad(loss, has_aux=True))(RELEASE["raw"])
    np.testing.assert_array_equal(assigned.reshape(8, 13, 13), RELEASE["assigned"])
    np.testing.assert_allclose(value, RELEASE["loss"], rtol=1e-5)
    np.testing.assert_allclose(grad, RELEASE["grad"], rtol=1e-4, atol=1e-6)


BOX = st.tuples(*[st.integers(0, 40)] * 2, *[st.integers(1, 40)] * 2).map(boxes.from_xywh)


@given(BOX, BOX)
def test_overlaps_agree_with_counting_pixels(first, second):
    masks = np.zeros((2, 80, 80), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, np.int32([first, second]), strict=True):
        mask[y1:y2, x1:x2] = True
    rows, columns = masks.any(0).nonzero()
    union, hull = len(rows), (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
    iou = masks.all(0).sum() / union
    ours = jax.jit(overlaps)(np.float32([first]), np.float32(second))
    np.testing.assert_allclose(np.ravel(ours), [iou, iou - (hull - union) / hull], atol=1e-6)
