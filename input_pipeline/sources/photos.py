"""Handles on photo files. Nothing is opened until a photo is read."""

import dataclasses
import os
import posixpath
import re

from etils import epath

from input_pipeline import images
from input_pipeline.errors import InputError
from input_pipeline.records import Photo

# COCO's ids have six digits at most, which tells its 2017 names from twelve-digit timestamps.
_COCO_NAME = re.compile(r"(?:COCO_(?:train|val)2014_)?0{6}([0-9]{6})\.jpg")


@dataclasses.dataclass(frozen=True, eq=False)
class CocoPhoto(Photo):
    """A photo known by its COCO id, under its 2014 or its 2017 name."""

    folder: str | None

    def read(self) -> bytes:
        if self.folder is None:
            raise InputError(f"Can't find {self.name}: give the folder of photos with --images.")
        short = f"{self.key:012d}.jpg"
        names = (f"COCO_train2014_{short}", short, f"COCO_val2014_{short}")
        for name in names:
            if (path := epath.Path(self.folder, name)).exists():
                return images.read_file(path)
        raise InputError(
            f"Can't find {self.name}: {self.folder} holds neither {names[0]} nor {short}. "
            "--images must be the folder that holds the photos themselves."
        )

    @property
    def name(self) -> str:
        return f"COCO photo {self.key}"


@dataclasses.dataclass(frozen=True, eq=False)
class NamedPhoto(Photo):
    """A photo that an annotation file named by a path."""

    written: str | None  # That path, as the user wrote it.


@dataclasses.dataclass(frozen=True, eq=False)
class FilePhoto(NamedPhoto):
    """A photo at a known path."""

    path: str

    def read(self) -> bytes:
        return images.read_file(self.path)

    @property
    def name(self) -> str:
        return self.path


class PhotoFinder:
    """Gives the photos of one annotation file, one shared handle each."""

    def __init__(self, annotations: epath.Path, folder: str | os.PathLike[str] | None) -> None:
        self._folder = None if folder is None else absolute(os.fspath(folder))
        self._base = self._folder or absolute(os.fspath(annotations.parent))
        self._by_id: dict[int, CocoPhoto] = {}
        self._by_path: dict[str, FilePhoto] = {}
        self._paths: dict[int | str, str] = {}

    def by_id(self, image_id: int) -> Photo:
        """The COCO photo with this id."""
        if image_id not in self._by_id:
            self._by_id[image_id] = CocoPhoto(image_id, self._folder)
        return self._by_id[image_id]

    def by_path(self, written: str, origin: str) -> Photo:
        """The photo at a path, which is relative to --images or else to the annotation file."""
        if written not in self._by_path:
            self._by_path[written] = self._locate(written, origin)
        return self._by_path[written]

    def _locate(self, written: str, origin: str) -> FilePhoto:
        if re.match(r"(?!gs://)\w+://", written) or re.search(r"[\x00-\x1f]", written):
            raise InputError(
                f"{origin}: the image {written!r} is neither a file's path nor a gs:// path."
            )
        path = written.replace("\\", "/")  # As Windows writes it.
        path = absolute(path if "://" in path else posixpath.join(self._base, path))
        coco_name = _COCO_NAME.fullmatch(posixpath.basename(path))
        # The whole path, because two data sets may each have their own "1.jpg".
        key = int(coco_name[1]) if coco_name else path
        if (earlier := self._paths.setdefault(key, path)) != path:
            raise InputError(
                f"{origin}: {path} and {earlier} are both named as COCO photo {key}. "
                "Use one path for it, or rename one of them if they are different photos."
            )
        return FilePhoto(key, written, path)


def absolute(path: str) -> str:
    """One spelling of a path that holds in any working directory."""
    scheme, separator, rest = os.fspath(epath.Path(path)).partition("://")
    if separator:
        return f"{scheme}://{posixpath.normpath(rest)}"
    return os.path.abspath(path)  # noqa: PTH100 (resolve() would rename linked photos)
