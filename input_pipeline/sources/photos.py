"""Finds the photo files that annotations name. No file is opened until its photo is read."""

import contextlib
import dataclasses
import os
import posixpath
import re

from etils import epath

from input_pipeline import images
from input_pipeline.errors import InputError, brief
from input_pipeline.records import Photo

# COCO's ids have six digits at most, which tells its 2017 names from twelve-digit timestamps.
_COCO_NAME = re.compile(r"(?:COCO_(?:train|val)2014_)?0{6}([0-9]{6})\.jpg")
_MAX_PATH = 1024
# An address, a control character, or a name longer than file systems allow.
_NO_PATH = re.compile(r"^(?!gs://)\w+://|^data:|[\x00-\x1f]|[^/\\]{256}")


def _coco_names(image_id: int | str) -> tuple[str, ...]:
    short = f"{image_id:012d}.jpg"
    return f"COCO_train2014_{short}", short, f"COCO_val2014_{short}"


@dataclasses.dataclass(frozen=True, eq=False)
class CocoPhoto(Photo):
    """A photo that is identified by its COCO id, and stored under its 2014 or its 2017 name."""

    folder: str | None

    def read(self) -> bytes:
        if self.folder is None:
            raise InputError(f"Can't find {self.name}: give the folder of photos with --images.")
        names = _coco_names(self.key)
        for name in names:
            try:  # Asking first whether it exists would cost a bucket one more request.
                return images.read_file(epath.Path(self.folder, name))
            except InputError as error:
                if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                    raise
        raise InputError(
            f"Can't find {self.name}: {self.folder} holds neither {names[0]} nor {names[1]}. "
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
        try:
            return images.read_file(self.path)
        except InputError as error:
            if isinstance(self.key, int) and isinstance(error.__cause__, FileNotFoundError):
                with contextlib.suppress(InputError):  # It may have the name of another year.
                    return CocoPhoto(self.key, posixpath.dirname(self.path)).read()
            raise

    @property
    def name(self) -> str:
        return self.path


class PhotoFinder:
    """Resolves the photo names of one annotation file. Rows on one photo share one handle.

    Args:
        annotations: The annotation file.
        folder: The value of `--images`. Without it, paths are relative to the annotation file.
    """

    def __init__(self, annotations: epath.Path, folder: str | os.PathLike[str] | None) -> None:
        self._folder = None if folder is None else absolute(os.fspath(folder))
        self._base = self._folder or absolute(os.fspath(annotations.parent))
        self._by_id: dict[int, CocoPhoto] = {}
        self._by_path: dict[str, FilePhoto] = {}
        self._paths: dict[int | str, str] = {}
        self._are_numbers_names: bool | None = None

    def by_id(self, image_id: int) -> Photo:
        """Returns the COCO photo with this id."""
        if image_id not in self._by_id:
            self._by_id[image_id] = CocoPhoto(image_id, self._folder)
        return self._by_id[image_id]

    def by_number(self, number: int, origin: str) -> Photo:
        """Returns the COCO photo with this id or, in a folder such as ReferIt's, NUMBER.jpg."""
        if self._are_numbers_names is None:
            is_there = bool(self._folder) and self.has(f"{number}.jpg")
            self._are_numbers_names = is_there and not any(map(self.has, _coco_names(number)))
        if self._are_numbers_names:
            return self.by_path(f"{number}.jpg", origin)
        return self.by_id(number)

    def by_name(self, file_name: str, origin: str) -> Photo:
        """Works as `by_path`, but also finds a COCO photo under the name of another year."""
        if self._folder and (coco_name := _COCO_NAME.fullmatch(file_name)):
            return self.by_id(int(coco_name[1]))
        return self.by_path(file_name, origin)

    def has(self, written: str) -> bool:
        """Whether there is a file at a path that the annotation file gives."""
        with contextlib.suppress(OSError, ValueError):
            return epath.Path(self._base, written).exists()
        return False

    def by_path(self, written: str, origin: str) -> Photo:
        """Returns the photo at a path.

        Args:
            written: The path as the annotation file gives it.
            origin: The file and row, for messages.

        Raises:
            InputError: It is not a local or gs:// path, or two paths name the same COCO photo.
        """
        if written not in self._by_path:
            self._by_path[written] = self._locate(written, origin)
        return self._by_path[written]

    def _locate(self, written: str, origin: str) -> FilePhoto:
        if len(written) > _MAX_PATH or _NO_PATH.search(written):
            raise InputError(
                f"{origin}: the image {brief(written)} is neither a file's path nor a gs:// path."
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
    """Returns a normalised path that doesn't depend on the working directory."""
    scheme, separator, rest = os.fspath(epath.Path(path)).partition("://")
    if separator:
        return f"{scheme}://{posixpath.normpath(rest)}"
    return os.path.abspath(path)  # noqa: PTH100 (resolve() would rename linked photos)
