"""`report.html`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crec_jax.evaluation import summary
from crec_jax.evaluation.answered import Answered
from crec_jax.evaluation.curves import charts
from crec_jax.evaluation.gallery import gallery
from crec_jax.evaluation.scores import Decisions, Scores
from crec_jax.inference.calibration import Calibration
from crec_jax.inference.workdir import TrainedModel
from crec_jax.reporting.page import render_page


class Section(NamedTuple):
    """One split's part of the report."""

    name: str
    split: Answered
    baselines: Mapping[str, Decisions]
    scores: Scores


def render(model: TrainedModel, name: str, sections: Sequence[Section]) -> str:
    """The whole page, pictures included."""
    parts = [
        {
            "name": section.name,
            "warnings": section.scores["warnings"],
            "tables": summary.tables(section.name, section.scores),
            "charts": list(charts(section.split, section.baselines)),
            "gallery": list(gallery(section.split)),
        }
        for section in sections
    ]
    return render_page(
        "evaluation/report.html",
        title=f"Evaluation of {name}",
        preset=model.config.preset or "default",
        step=model.step,
        is_calibrated=model.calibration != Calibration(),
        splits=parts,
    )
