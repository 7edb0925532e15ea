"""Tests whether an adapter would make BLIP-VQA a better verifier for the shipped model.

From a checkout:

    python -m launch.verifier_adapters phrases.jsonl runs/transbind/transbind_0

For each phrase without an operator, it takes the shipped model's best box, and asks the verifier's
question about that crop. It prints how well "yes" tells the true phrases from the false ones.
"""

import argparse

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

from crec_jax import devices
from crec_jax.diagnostics.lvlm import adapter
from crec_jax.parsing.parse import parse
from crec_jax.parsing.tree import Description
from crec_jax.photos import verifier
from crec_jax.predict import Predictor
from crec_jax.predict.loading import TrainedModel
from crec_jax.pretrained.transformer import pad_ids
from crec_jax.workdir.run import Workdir
from input_pipeline.records import by_photo
from input_pipeline.sources import read_annotations

LONGEST_QUESTION = 24  # In tokens. Every question is padded to this, and longer ones are left out.


def main() -> None:
    """Prints the AUROC of the model alone, and with each adapter."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations", help="a table of true and false phrases")
    parser.add_argument("workdirs", nargs="+", help="adapters in the same BLIP-VQA")
    parser.add_argument("--photos", type=int, default=45, help="default: %(default)s")
    args = parser.parse_args()
    devices.cache_compiles()
    predictor = Predictor(TrainedModel.load().without_verifier())
    host = adapter.load_base(Workdir.named(args.workdirs[0]).read_run().config)
    adapters = {"No adapter": None} | {x: adapter.load_adapter(x)[1] for x in args.workdirs}
    yes, no = (host.answer_ids(word)[0] for word in ("yes", "no"))
    answer_logits, labels, scores = jax.jit(host.answer_logits), [], []
    for photo, rows in list(by_photo(read_annotations([args.annotations])).items())[: args.photos]:
        image = photo.load()
        for row in rows:
            tree = parse(row.text)
            question = (
                isinstance(tree, Description) and tree.is_plain and verifier.question_about(tree)
            )
            if not question or len(ids := host.question_ids(question)) > LONGEST_QUESTION:
                continue
            (result,) = predictor.predict(image, row.text)
            visual = host.visual_tokens(verifier.crop_around(image, result.best_box))[None]
            padded = pad_ids([ids, [0] * LONGEST_QUESTION], 0)[:1]
            inputs = host.params, visual, padded, np.array([len(ids) - 1]), np.array([[yes]])
            logits = np.array([answer_logits(*inputs, each)[0, 0] for each in adapters.values()])
            scores.append(logits[:, yes] - logits[:, no])
            labels.append(row.box is not None)
    print(f"{len(labels)} phrases, of which {sum(labels)} are true")
    for name, column in zip(adapters, np.transpose(scores), strict=True):
        print(f"{name}: AUROC {roc_auc_score(labels, column):.3f}")


if __name__ == "__main__":
    main()
