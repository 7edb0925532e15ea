"""Draws a small labelled data set of washers and hex nuts on a tray, for the second tutorial.

From a checkout:

    python -m launch.sample_photos FOLDER

It writes `photos/` with their boxes in `labels.jsonl`, and `new/`, which has no labels.
"""

import argparse
import json
import pathlib
import random

from PIL import Image, ImageDraw, ImageFilter

SIDE = 480
CELL = 120  # Each part lies within its own cell of a grid, so that none overlaps another.
CORNERS = {"a washer": 60, "a hex nut": 6}  # A washer is a polygon with very many corners.


def draw_tray(rng: random.Random) -> tuple[Image.Image, dict[str, list[list[int]]]]:
    """Returns a picture with two to six parts, and the boxes of each kind of part."""
    image = Image.new("RGB", (SIDE, SIDE), background := (40, rng.randint(60, 110), 90))
    boxes: dict[str, list[list[int]]] = {name: [] for name in CORNERS}
    cells = [(x, y) for x in range(CELL // 2, SIDE, CELL) for y in range(CELL // 2, SIDE, CELL)]
    for x, y in rng.sample(cells, rng.randint(2, 6)):
        name, radius = rng.choice(list(CORNERS)), rng.randint(28, 44)
        centre = x + rng.randint(-14, 14), y + rng.randint(-14, 14)
        mask = Image.new("1", image.size)
        ImageDraw.Draw(mask).regular_polygon((*centre, radius), CORNERS[name], rng.random() * 60, 1)
        image.paste((rng.randint(150, 220),) * 3, mask=mask)
        ImageDraw.Draw(image).circle(centre, 0.45 * radius, background, "black", 2)
        boxes[name].append(list(mask.getbbox() or ()))
    return image.filter(ImageFilter.GaussianBlur(0.8)), boxes


def main() -> None:
    """Writes the data set."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path, help="a folder that doesn't exist yet")
    parser.add_argument("--labelled", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--new", type=int, default=10, help="default: %(default)s")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already; name a new folder.")
    rng, rows = random.Random(0), []
    for subfolder, count in (("photos", args.labelled), ("new", args.new)):
        (args.folder / subfolder).mkdir(parents=True)
        for name in (f"{subfolder}/tray_{index:02d}.jpg" for index in range(count)):
            image, boxes = draw_tray(rng)
            image.save(args.folder / name, quality=90)
            if subfolder == "photos":
                rows += [{"image": name, "query": x, "boxes_xyxy": boxes[x]} for x in boxes]
    (args.folder / "labels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{args.folder} has {args.labelled} labelled photos and {args.new} new ones.")


if __name__ == "__main__":
    main()
