"""AFC where the answer is known: on the default C-REC, and on controls. `-s` prints the figures."""

import copy
import dataclasses
import random

import jax
import numpy as np
import pytest
from etils import epath

from crec_jax.config import load_config
from crec_jax.diagnostics import afc, edited, sec
from crec_jax.diagnostics.evaluation import Evaluation, balanced_order
from crec_jax.diagnostics.lvlm.smolvlm_host import SmolVlmHost
from crec_jax.diagnostics.suite import read_suite
from crec_jax.diagnostics.wrappers.flax_lvlm import FlaxLvlm
from crec_jax.diagnostics.wrappers.grounding import GroundingModel
from crec_jax.diagnostics.wrappers.under_test import TextModelUnderTest
from crec_jax.main import main
from crec_jax.predict.loading import TrainedModel
from crec_jax.pretrained.hub import HubModel
from crec_jax.reporting.bootstrap import Bootstrap
from crec_jax.training.loop import train_and_evaluate
from crec_jax.training.state import initial_weights

pytestmark = pytest.mark.slow

FACTORS = ("attribute", "relation")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train_and_evaluate(load_config(), workdir := tmp_path_factory.mktemp("default"))
    return TrainedModel.load(workdir)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    suite = tmp_path_factory.mktemp("suite") / "suite.jsonl"
    assert main(["pairs", "--scenes=150", f"--output={suite}"]) == 0
    return balanced_order([pair for pair in read_suite(suite) if pair.factor in FACTORS], 0)[:200]


def with_random_weights(trained, pair, seed):
    featurizer = trained.family.featurizer
    inputs = featurizer.view(pair.photo, None).arrays, featurizer.encode([("red",)])
    photo, query = ({name: x[None] for name, x in arrays.items()} for arrays in inputs)
    return dataclasses.replace(trained, weights=initial_weights(trained.family, photo, query, seed))


def with_maps(under_test, cases, folder, method="ig"):
    """Each side that has a map, with its pair."""
    cases = [case._replace(replies=copy.deepcopy(case.replies)) for case in cases]
    Evaluation(under_test, epath.Path(folder)).attribute(cases, method)
    return [(case.pair, reply) for case in cases for reply in case.replies if reply.attributions]


def asked(under_test, pairs, folder):
    cases = Evaluation(under_test, epath.Path(folder)).ask(pairs, ())
    print(f"pair accuracy: {np.mean([case.is_right for case in cases]):.1%} of {len(cases)}")
    return cases


def examined(model, pairs, folder, method="ig"):
    under_test = GroundingModel(model, model.family.model)
    return with_maps(under_test, asked(under_test, pairs, folder), folder, method)


def mean_afc(name, sides, of_other_photos=False):
    """With `of_other_photos`, each map meets up to 20 regions that aren't its photo's."""
    found = [(pair.photo, *reply.attributions.values()) for pair, reply in sides]
    rng, scores = random.Random(0), []
    for photo, own in found:
        others = [other for place, other in found if place != photo]
        regions = rng.sample(others, min(20, len(others))) if of_other_photos else [own]
        each = [afc.attribution_factor_coherence(own.maps, x.region, 0.5) for x in regions]
        scores.append(np.mean(each))
    estimate = Bootstrap([photo for photo, _ in found]).mean(scores)
    print(f"{name}: {estimate.text(2)} on {estimate.rows} sides")
    return estimate.value


def test_a_grounded_model_scores_on_both_verdicts_and_only_on_the_right_region(
    trained, pairs, tmp_path
):
    sides = examined(trained, pairs, tmp_path)
    scores = [
        mean_afc(
            f"{factor}, found={is_found}",
            [(p, reply) for p, reply in sides if (p.factor, reply.output[0]) == (factor, is_found)],
        )
        for factor in FACTORS
        for is_found in (True, False)
    ]
    mean_afc("all", sides)
    mean_afc("all, by Grad-CAM", examined(trained, pairs, tmp_path, "gradcam"))
    assert abs(mean_afc("other photos' regions", sides, True)) < 0.05
    assert min(scores) >= 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class Hidden(edited.EditedPhoto):
    boxes: tuple

    def load(self):
        image = self.original.load()
        for box in self.boxes:
            image.paste((30, 30, 36), tuple(map(int, box)))
        return image


def gap(under_test, pair, boxes):
    """How much more the model believes the true side than the false one, in log-odds."""
    total = 0
    for side in pair.sides:
        side = dataclasses.replace(side, photo=Hidden("hidden", side.photo, boxes))
        probe = under_test.probe(side, [side.box is not None], "verdict")
        total += probe.evaluate([layer.values for layer in probe.layers])[0][0]
    return total


def test_hiding_what_a_map_shows_removes_the_difference_between_the_sides(trained, pairs, tmp_path):
    pairs = [pair for pair in pairs if sec.flips_match(pair) and pair.mode != "mirrored"]
    under_test, gaps, agrees = GroundingModel(trained, trained.family.model), [], []
    for pair, reply in examined(trained, pairs, tmp_path)[::2]:
        boxes, region = [thing.box for thing in pair.photo.things], tuple(pair.sides[0].region)
        without = np.array([gap(under_test, pair, (box,)) for box in boxes])
        if (is_other := np.array([box not in region for box in boxes])).any():
            gaps.append(
                [gap(under_test, pair, x) for x in ((), region)] + [without[is_other].mean()]
            )
            shown = reply.attributions["ig"].maps[0]
            weights = [np.sum(shown * afc.region_map([box], pair.photo.size())) for box in boxes]
            agrees.append([np.argmax(weights) == without.argmin(), 1 / len(boxes)])
    (whole, region, other), (agreement, chance) = np.mean(gaps, 0), np.mean(agrees, 0)
    print(f"{len(gaps)} pairs: gap {whole:.1f}, {region:.1f} without the region, {other:.1f} else")
    print(f"the map's first object is occlusion's in {agreement:.0%}, by chance {chance:.0%}")
    assert region < whole / 3 < 2 * whole / 3 < other
    assert agreement > 2 * chance


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_random_weights_score_nothing(trained, pairs, tmp_path, seed):
    sides = examined(with_random_weights(trained, pairs[0], seed), pairs, tmp_path)
    assert np.mean([reply.attributions["ig"].maps[0].any() for _, reply in sides]) > 0.9
    assert abs(mean_afc("random weights", sides)) < 0.05


def test_smolvlm_scores_above_both_controls(pairs, tmp_path):
    """A shuffled decoder writes no factor word, so it is scored on the real model's answers."""
    model = SmolVlmHost(HubModel("HuggingFaceTB/SmolVLM-256M-Instruct"), "bfloat16")
    under_test = TextModelUnderTest(FlaxLvlm(model), 20)
    cases = asked(under_test, pairs[:16], tmp_path)
    sides = with_maps(under_test, cases, tmp_path)
    for factor in FACTORS:
        mean_afc(factor, [(pair, reply) for pair, reply in sides if pair.factor == factor])
    real, elsewhere = mean_afc("all", sides), mean_afc("other photos' regions", sides, True)

    rng = np.random.default_rng(0)
    model.params["layers"] = jax.tree.map(
        lambda x: jax.device_put(rng.permutation(np.ravel(x)).reshape(x.shape)),
        model.params["layers"],
    )
    under_test = TextModelUnderTest(FlaxLvlm(model), 20)
    shuffled = mean_afc("random weights", with_maps(under_test, cases, tmp_path / "shuffled"))
    assert real > max(abs(elsewhere), abs(shuffled))
