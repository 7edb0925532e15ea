"""What is known of a photo's objects, whichever annotations it came from."""

import dataclasses
import functools
from collections.abc import Mapping

from crec_jax.diagnostics import edited
from input_pipeline.boxes import Box, Size, area
from input_pipeline.records import Photo
from input_pipeline.sources import scenes

# The colours that an object is painted in. No two are easily taken for each other.
PAINTS = {
    "red": (205, 30, 30),
    "green": (35, 160, 55),
    "blue": (35, 85, 215),
    "yellow": (235, 210, 35),
    "purple": (140, 50, 190),
}


@dataclasses.dataclass(frozen=True)
class Entity:
    """One annotated object."""

    name: str
    box: Box
    looks: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Colour, material, fill.
    color_share: float | None = None  # Of its pixels, when the colour was measured.
    polygons: tuple[edited.Polygon, ...] = ()  # Its mask, if it can be painted.
    mask_area: float | None = None  # In pixels.
    relations: tuple[tuple[str, int], ...] = ()  # Such as "on", with the other object's index.
    is_crowd: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Picture:
    """A photo and its objects."""

    photo: Photo
    size: Size
    things: tuple[Entity, ...]
    source: str
    is_complete: bool  # Whether every object of the source's categories is annotated.

    @functools.cached_property
    def is_drawn(self) -> bool:
        """Whether it is a built-in scene, of which everything is known."""
        return isinstance(edited.unedited(self.photo), scenes.Scene)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The categories in it."""
        return tuple(sorted({thing.name for thing in self.things}))

    @property
    def nouns(self) -> list[str]:
        """Everything that its objects can be called."""
        return sorted(self._by_noun)

    def find(self, noun: str) -> list[Entity]:
        """The objects that a noun such as "dog" or "red circle" stands for."""
        return self._by_noun.get(noun, [])

    def share(self, thing: Entity) -> float:
        """How much of the photo the object's box takes."""
        return area(thing.box) / (self.size[0] * self.size[1])

    def mirrored(self) -> "Picture":
        """The mirror image."""
        width = self.size[0]
        things = tuple(
            dataclasses.replace(
                t, box=(width - t.box[2], t.box[1], width - t.box[0], t.box[3]), polygons=()
            )
            for t in self.things
        )
        return dataclasses.replace(self, photo=edited.mirror(self.photo), things=things)

    def recolored(self, thing: Entity, color: str) -> "Picture":
        """The picture with one object in one of the `PAINTS`."""
        index = self.things.index(thing)
        if isinstance(self.photo, scenes.Scene):
            photo = edited.redraw(self.photo, index, color)
        else:
            photo = edited.recolor(self.photo, thing.polygons, PAINTS[color])
        painted = dataclasses.replace(
            thing, looks={**thing.looks, "color": color}, color_share=None
        )
        things = (*self.things[:index], painted, *self.things[index + 1 :])
        return dataclasses.replace(self, photo=photo, things=things)

    @functools.cached_property
    def _by_noun(self) -> dict[str, list[Entity]]:
        found: dict[str, list[Entity]] = {}
        for thing in self.things:
            # "The red bus" is only known to be unique where every object's looks are known.
            looks = thing.looks.values() if self.is_drawn else ()
            for noun in (thing.name, *(f"{look} {thing.name}" for look in looks)):
                found.setdefault(noun, []).append(thing)
        return found
