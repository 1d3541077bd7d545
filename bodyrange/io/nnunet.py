"""The directory layout and dataset.json of nnU-Net and the Medical Segmentation Decathlon."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from bodyrange.errors import BodyrangeError

DESCRIPTION_NAME = "dataset.json"
LABEL_DIRECTORIES = {"imagesTr": "labelsTr", "imagesTs": "labelsTs"}
"""The directory of label maps for each directory of images."""
VOLUME_SUFFIX_PATTERN = re.compile(r"(\.seg)?\.(nii|hdr|nrrd|nhdr|mha|mhd)(\.gz)?$", re.IGNORECASE)
_CHANNEL_PATTERN = re.compile(r"(.+)_([0-9]{4})")
_MAX_UNDECLARED_CHANNELS = 16


def get_case_name(name: str) -> str:
    """Strip the volume and first-channel suffixes: ``liver_7_0000.nii.gz`` gives ``liver_7``."""
    return VOLUME_SUFFIX_PATTERN.sub("", name).removesuffix("_0000")


def read_description(path: Path) -> dict[str, Any]:
    """Parse the dataset.json at ``path``. Raises ``bad_labels`` if it is not a JSON object."""
    try:
        description = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BodyrangeError("bad_labels", f"{path} is not valid JSON: {error}.") from error
    if not isinstance(description, dict):
        raise BodyrangeError("bad_labels", f"{path} must contain a JSON object.")
    return description


def read_label_values(path: Path) -> list[tuple[str, int]]:
    """Return each name in a dataset.json with each of its values.

    ``labels`` is ``{name: values}`` in nnU-Net 2, and ``{value: name}`` in nnU-Net 1 and the Decathlon.
    """
    labels = read_description(path).get("labels")
    if not isinstance(labels, dict):
        raise BodyrangeError("bad_labels", f'{path} has no "labels" object in the nnU-Net format.')
    if all(key.isdecimal() for key in labels):
        return [(str(name), int(key)) for key, name in labels.items()]
    pairs = [
        (name, value)
        for name, values in labels.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    for name, value in pairs:
        if not re.fullmatch(r"[0-9]{1,9}(\.0)?", str(value).strip()):
            raise BodyrangeError(
                "bad_labels",
                f"{path}: the value of the label {name!r} must be a non-negative integer, "
                f"but is {json.dumps(value)[:40]}.",
            )
    return [(name, int(float(value))) for name, value in pairs]


@dataclass(frozen=True)
class NnunetDataset:
    """A directory with ``imagesTr`` or ``imagesTs``, and optionally label maps and a dataset.json."""

    root: Path
    description: dict[str, Any] | None

    @classmethod
    def read(cls, root: Path) -> NnunetDataset:
        path = root / DESCRIPTION_NAME
        return cls(root, read_description(path) if path.is_file() else None)

    @staticmethod
    def find_root(path: Path) -> Path | None:
        """Return the root of the dataset in which ``path`` is an image or a label map, or None."""
        directory = path.absolute().parent
        is_member = directory.name in (*LABEL_DIRECTORIES, *LABEL_DIRECTORIES.values())
        return directory.parent if is_member and path.is_file() else None

    def is_primary_image(self, path: Path) -> bool:
        """Return whether ``path`` is the image that locates its case: the CT channel, or else the first."""
        if path.absolute().parent.name not in LABEL_DIRECTORIES:
            return False
        channel = self._split_channel(path)[1]
        names = self._get_channel_names()
        ct_channels = [key for key, name in names.items() if str(name).upper() == "CT" and key.isdecimal()]
        return channel in (None, int(ct_channels[0]) if ct_channels else 0)

    def list_other_channels(self, image: Path) -> list[Path]:
        case_name, channel = self._split_channel(image)
        if channel is None:
            return []
        suffix = image.name[len(f"{case_name}_0000") :]
        count = len(self._get_channel_names()) or _MAX_UNDECLARED_CHANNELS
        paths = (image.with_name(f"{case_name}_{other:04}{suffix}") for other in range(count))
        return [path for path in paths if path != image and path.is_file()]

    def get_label_path(self, image: Path) -> Path:
        """Return where the label map of ``image`` is expected. The file may not exist."""
        suffix = image.name.removeprefix(VOLUME_SUFFIX_PATTERN.sub("", image.name))
        directory = self.root / LABEL_DIRECTORIES[image.absolute().parent.name]
        return directory / f"{self._split_channel(image)[0]}{suffix}"

    def describe_copy(self, root: Path, file_ending: str | None) -> dict[str, Any]:
        """Return the dataset.json of a copy at ``root`` that may lack some cases.

        Args:
            root: The directory of the copy, whose cases are counted.
            file_ending: The suffix of its files if they were converted, otherwise None.
        """
        description = dict(self.description or {})
        for directory, list_key, count_key in (
            ("imagesTr", "training", "numTraining"),
            ("imagesTs", "test", "numTest"),
        ):
            images = [path for path in root.glob(f"{directory}/*") if VOLUME_SUFFIX_PATTERN.search(path.name)]
            case_names = {self._split_channel(path)[0] for path in images}
            if count_key in description:
                description[count_key] = len(case_names)
            if isinstance(entries := description.get(list_key), list):
                description[list_key] = [entry for entry in entries if _get_entry_case(entry) in case_names]
        description.pop("dataset", None)  # Paths of the original files, which override the directories.
        if file_ending and "file_ending" in description:
            description["file_ending"] = file_ending
            description.pop("overwrite_image_reader_writer", None)
        return description

    def _get_channel_names(self) -> dict[str, Any]:
        names = (self.description or {}).get("channel_names") or (self.description or {}).get("modality")
        return names if isinstance(names, dict) else {}

    def _split_channel(self, image: Path) -> tuple[str, int | None]:
        """Return the case name and the channel, which is None in the Decathlon's layout."""
        stem = VOLUME_SUFFIX_PATTERN.sub("", image.name)
        # In that layout a name such as case_0001 is the case number, and the label map has the same name.
        if not (match := _CHANNEL_PATTERN.fullmatch(stem)) or (self.root / "labelsTr" / image.name).is_file():
            return stem, None
        has_first_channel = image.with_name(image.name.replace(stem, f"{match[1]}_0000", 1)).is_file()
        return (match[1], int(match[2])) if has_first_channel else (stem, None)


def _get_entry_case(entry: Any) -> str:
    """Return the case name in an entry of ``training`` or ``test``, which is a path or ``{"image": path}``."""
    return get_case_name(PurePosixPath(str(entry.get("image") if isinstance(entry, dict) else entry)).name)
