"""Writes the answers that a model is sure of as a table, on which another model can train."""

import json
import logging
from collections.abc import Sequence

from crec_jax.predict.folders.answer_file import AnswerFile
from crec_jax.predict.folders.questions import Question
from crec_jax.result import Result
from input_pipeline.boxes import area
from input_pipeline.files import write_atomically

logger = logging.getLogger(__name__)

# A true row needs this probability that its box is right, and a false one that nothing fits.
SURE_BOX = 0.6
SURE_REJECTION = 0.9


def write_training_table(path: str, questions: Sequence[Question], answers: AnswerFile) -> None:
    """Writes a JSON line for each sure answer, with the columns that `--annotations` reads.

    Args:
        path: The file to write.
        questions: The photos and their queries.
        answers: A file that answers all of them.
    """
    rows = [
        {"image": question.image, "query": x.query, "boxes_xyxy": x.boxes, "split": "train"}
        for question in questions
        for x in answers.read(question.image, question.queries)
        if _is_sure(x)
    ]
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
    true = sum(bool(row["boxes_xyxy"]) for row in rows)
    total = sum(len(question.queries) for question in questions)
    logger.info(
        "Of %d answers, %s keeps %d true and %d false.", total, path, true, len(rows) - true
    )


def _is_sure(result: Result) -> bool:
    if result.found:
        return min(result.scores) >= SURE_BOX and all(area(box) >= 1 for box in result.boxes)
    is_rejected = result.status == "not_found" and result.can_reject
    return is_rejected and 1 - result.probability >= SURE_REJECTION
