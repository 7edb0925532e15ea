"""What a diagnosis covers. Light to import, since the command's help shows these defaults."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    """A count of None means all. Every subset is seeded, and balanced by factor."""

    max_pairs: int | None = None
    gradcam_pairs: int | None = None
    ig_pairs: int | None = 40  # Each costs about eight times as much as its Grad-CAM.
    hallucination_photos: int | None = 40
    max_new_tokens: int = 20
    afc_lambda: float = 0.5
    blind: bool = False
    seed: int = 0
