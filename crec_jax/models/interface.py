"""The interface of a model family: what differs between the paper's network and the shipped model.

The loader, the train step, the losses, the metrics and the workdir are the same for both.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, Self

import flax.linen as nn
from etils import epath
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.models.outputs import Outputs
from crec_jax.weights import Variables
from input_pipeline.featurizer import Featurizer
from input_pipeline.records import Photo, Record
from input_pipeline.text import Words


class Family(Protocol):
    """A model, with the code that prepares its inputs. It is a dataclass."""

    config: ConfigDict

    @property
    def model(self) -> nn.Module:
        """The Flax module. It has three methods, each of which takes `train` last.

        `encode_photos(photo)` returns a pytree of arrays whose first axis is P. `answer(features,
        query)` returns `Outputs` for P x Q queries. `embed_queries(query)` returns `Outputs.text`
        alone, for any leading axes.
        """

    @property
    def featurizer(self) -> Featurizer:
        """Turns photos and queries into the model's arrays."""

    @property
    def training_featurizer(self) -> Featurizer:
        """The featurizer with the shapes that training uses."""

    @property
    def gives_several(self) -> bool:
        """Whether the model gives `Outputs.member_logits`, and so can answer "two dogs"."""

    @property
    def frozen(self) -> tuple[str, ...]:
        """The paths under "params", such as "text/words", that are not trained."""

    @classmethod
    def create(cls, config: ConfigDict, records: Sequence[Record], parent: Self | None) -> Self:
        """Builds the family for a new run.

        Args:
            config: The run's config.
            records: The training records.
            parent: The family of the workdir that `config.init_from` names, if any.

        Returns:
            The family.

        Raises:
            InputError: If the config is inconsistent, or a file that it names can't be read.
        """

    @classmethod
    def load(cls, config: ConfigDict, directory: epath.Path) -> Self:
        """Builds the family of an existing workdir.

        Args:
            config: The workdir's config.
            directory: The folder that `save` wrote to.

        Returns:
            The family.
        """

    def save(self, directory: epath.Path) -> None:
        """Writes the files that `load` needs into `directory`, beside the config."""

    def prepare(
        self, photos: Sequence[Photo], queries: Sequence[Words], store: bool = True
    ) -> None:
        """Fills the feature caches that the featurizer reads.

        Args:
            photos: The photos that will be asked about.
            queries: The queries that will be asked.
            store: Whether to write the features to disk. If not, they are held in memory, where
                they replace those of the previous call.
        """

    def load_pretrained(self, variables: Variables) -> Variables:
        """Returns freshly initialised `variables` with the published weights put in."""

    def localization_loss(
        self, outputs: Outputs, boxes: Float[Array, "P Q K 4"], has_box: Bool[Array, "P Q"]
    ) -> tuple[Float[Array, "P Q"], Float[Array, "P Q"]]:
        """Computes the box loss L_loc.

        Args:
            outputs: The model's outputs.
            boxes: Each query's true boxes on the canvas, padded with zeros.
            has_box: False for a counterfactual query.

        Returns:
            Each query's summed loss, and its contribution to the divisor of the global batch's
            mean.
        """


def model_for(family: Family, config: ConfigDict) -> nn.Module:
    """Builds a family's module from a copy of its config, whose values may be JAX's tracers."""
    return dataclasses.replace(family, config=config).model  # type: ignore[type-var]
