"""Find and read masks: volumes in the layouts of TotalSegmentator, nnU-Net and 3D Slicer, and DICOM SEG."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
lazy from nibabel.nifti1 import Nifti1Extension

from bodyrange.errors import BadMaskError, BodyrangeError
from bodyrange.io.dicom_seg import SEG_SOP_CLASSES, DicomSeg, read_source_uids
from bodyrange.io.dicom_volume import DicomVolume
from bodyrange.io.discovery import FileInspector
from bodyrange.io.files import InputFile, SkippedFile, walk_files
from bodyrange.io.formats import nifti, nrrd
from bodyrange.io.grids import register_grid
from bodyrange.io.instance import Instance
from bodyrange.io.nnunet import DESCRIPTION_NAME, VOLUME_SUFFIX_PATTERN, get_case_name, read_label_values
from bodyrange.io.series import Series
from bodyrange.io.volume_header import VolumeHeader, VoxelGrid
from bodyrange.limits import DEFAULT_LIMITS
from bodyrange.models.anatomy import ORGANS, VERTEBRAE
from bodyrange.models.segmentation import PAIRED_BONES, STRUCTURE_LABELS
from bodyrange.models.volume import PIXEL_MM, Volume

Mask = VolumeHeader | DicomSeg
MaskNames = Mapping[int, str]

_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_LESION_PATTERN = "tumou?rs?|cancer|cysts?|lesions?|mass(es)?"
_STRUCTURE_PATTERNS = {
    "liver": "liver( segment [1-8])?",
    "spleen": "spleen",
    "kidney": "kidneys?",
    "pancreas": "pancreas",
    "heart": "heart( myocardium| atrium| ventricle)?",
    "bladder": "(urinary )?bladder",
    "lungs": "lungs?( (upper|middle|lower) lobe)?|(upper|middle|lower) lobe( of)? lung",
    "thyroid": "thyroid( gland)?",
    "brain": "brain",
    "hip": "hip( bone)?",
    "femur": "femur|(head of femur|femoral head)",
    "clavicle": "clavicula|clavicle",
    "tibia": "tibia",
    "trachea": "trachea",
    "aorta": "aorta|arota",  # AMOS uses this misspelling.
    "skull": "skull",
    "hyoid": "hyoid",
    "eyes": "eyes?|eyeball",
}
_VERTEBRA_PATTERN = re.compile(r"(?:vertebrae? )?([ctls][0-9]{1,2})(?: vertebra)?")


def read_mask(path: Path) -> Mask:
    """Read the header of a mask in any volume format, or a DICOM SEG; raise ``bad_mask`` if that fails."""
    entry = FileInspector(DEFAULT_LIMITS, limit_per_archive=True).inspect(InputFile.from_source(path))
    if isinstance(entry, Instance) and not entry.damage:
        if entry.volume_header:
            return entry.volume_header
        if entry.sop_class_uid in SEG_SOP_CLASSES:
            return DicomSeg.read(path)
    cause = entry.reason if isinstance(entry, SkippedFile) else getattr(entry, "damage", None)
    detail = f": {cause}" if cause else ""
    raise BodyrangeError("bad_mask", f"{path} is not a NIfTI, NRRD, MetaImage or DICOM SEG mask{detail}.")


def register_mask(mask: Mask, series: Series, scan_grid: VoxelGrid | None) -> VoxelGrid:
    """Return the grid of ``mask`` in the coordinates of ``series``, whose own grid is ``scan_grid``.

    Raises:
        BodyrangeError: ``bad_mask`` if its geometry or its references contradict the scan's.
    """
    if isinstance(mask, DicomSeg):
        mask.check_reference(series)
    elif series.stack and series.instances[0].is_dicom:
        plane, _, image_count = series.stack.get_slice_geometry()
        is_even = scan_grid and scan_grid.shape[2] == image_count
        if not is_even and sorted(mask.grid.shape) == sorted((*plane.shape, image_count)):
            raise BodyrangeError(
                "bad_mask",
                f"{mask.name} has one slice for each of the scan's {image_count} images, but those are not "
                f"evenly spaced, so its geometry ({mask.grid}) misplaces them.",
            )
    return register_grid(mask.grid, scan_grid, mask.name, has_axis_order=not series.instances[0].is_dicom)


def iter_volume_paths(path: Path) -> Iterator[Path]:
    """Yield ``path`` if it is a file, otherwise the non-hidden files below it with a volume suffix."""
    if not path.is_dir():
        yield path
        return
    yield from (file for file in _iter_visible_paths(path) if VOLUME_SUFFIX_PATTERN.search(file.name))


def _iter_visible_paths(path: Path) -> Iterator[Path]:
    for file in walk_files(InputFile.from_source(path)):
        if isinstance(file, InputFile) and file.path and file.path.name[0] != ".":
            yield file.path


def index_seg_files(directory: Path) -> dict[str, list[Path]]:
    """Return the DICOM SEG files at or below ``directory`` by the UID of the series that they segment."""
    inspector, paths_by_uid = FileInspector(DEFAULT_LIMITS, limit_per_archive=True), defaultdict(list)
    for path in _iter_visible_paths(directory):
        if not VOLUME_SUFFIX_PATTERN.search(path.name):
            entry = inspector.inspect(InputFile.from_source(path))
            if isinstance(entry, Instance) and entry.sop_class_uid in SEG_SOP_CLASSES:
                for series_uid in read_source_uids(path):
                    paths_by_uid[series_uid].append(path)
    return paths_by_uid


class MaskFinder:
    """Match masks to scans: volumes by their names, and DICOM SEG files by their references.

    Args:
        mask_paths: Masks or directories of masks. A relative path that does not exist is looked up in
            each scan's directory.
        sibling_paths: Further paths to look up in each scan's directory.
    """

    def __init__(self, mask_paths: Sequence[Path], sibling_paths: Sequence[Path] = ()) -> None:
        self._sibling_paths = [
            mask_path for mask_path in mask_paths if not mask_path.exists() and not mask_path.is_absolute()
        ]
        self._fixed_paths = [mask_path for mask_path in mask_paths if mask_path not in self._sibling_paths]
        self._sibling_paths += sibling_paths
        self._resolved_paths = [mask_path.resolve() for mask_path in self._fixed_paths]
        self._paths_by_case: dict[str, list[Path]] = defaultdict(list)
        self._seg_indices: dict[Path, dict[str, list[Path]]] = {}
        for mask_path in self._fixed_paths:
            if not mask_path.exists():
                raise BodyrangeError("not_found", f"The mask path {mask_path} does not exist.")
            children = sorted(mask_path.iterdir()) if mask_path.is_dir() else [mask_path]
            for path in children:
                if path.is_dir() or VOLUME_SUFFIX_PATTERN.search(path.name):
                    self._paths_by_case[get_case_name(path.name)].append(path)

    def is_mask(self, path: Path) -> bool:
        """Return whether the volume file ``path`` is one of the masks, so that it is not treated as a scan."""
        if any(path.resolve().is_relative_to(mask_path) for mask_path in self._resolved_paths):
            return True
        names = [f"/{mask_path.as_posix()}/" for mask_path in self._sibling_paths]
        return any(name in f"/{path.as_posix()}/" for name in names)

    def find(self, scan: Path, series_uid: str | None = None, *, is_only_scan: bool) -> list[Path]:
        """Return the mask files, and the directories of mask volumes, of ``scan``.

        Unless ``is_only_scan``, a mask outside the scan's directory must be named like the scan or that
        directory, or be a DICOM SEG that references ``series_uid``.
        """
        directories = [scan, scan.parent] if scan.is_dir() else [scan.parent]
        sibling_paths = [
            path
            for directory in directories
            for mask_path in self._sibling_paths
            if (path := directory / mask_path).exists()
        ]
        matching_paths = self._paths_by_case.get(get_case_name(scan.name)) or self._paths_by_case.get(
            scan.absolute().parent.name, []
        )
        paths = sibling_paths + (matching_paths or (self._fixed_paths if is_only_scan else []))
        paths = [path for path in paths if any(iter_volume_paths(path))]
        for location in (*sibling_paths, *self._fixed_paths) if series_uid else ():
            if location not in self._seg_indices:
                self._seg_indices[location] = index_seg_files(location)
            paths += self._seg_indices[location].get(series_uid or "", [])
        return list(dict.fromkeys(paths))


def normalize_structure_name(name: str) -> str | None:
    """Map a mask's name to a structure, such as ``kidney_cyst_left`` to ``left_kidney``; None if unknown."""
    words = re.findall("[a-z]+[0-9]*|[0-9]+", name.lower())
    side = next((_SIDES[word] for word in words if word in _SIDES), None)
    text = " ".join(word for word in words if word not in _SIDES)
    if (match := _VERTEBRA_PATTERN.fullmatch(text)) and match[1].upper() in VERTEBRAE:
        return match[1].upper()
    matches = (
        structure_name
        for structure_name, spelling in _STRUCTURE_PATTERNS.items()
        if re.fullmatch(f"({spelling})( ({_LESION_PATTERN}))?", text)
    )
    structure = next(matches, None)
    if structure == "kidney":
        return f"{side}_kidney" if side else "kidneys"
    return f"{side or 'left'}_{structure}" if structure in PAIRED_BONES else structure


def _map_mask_values(mask: Mask, path: Path, names: MaskNames | None) -> dict[int, str]:
    """Map mask values to structures, using the mask's header, else ``names``, else dataset.json."""
    names = read_header_names(mask) or names or _read_dataset_json_names(path)
    if isinstance(mask, DicomSeg):  # Its labels are free text, such as "Segment_1".
        coded_names = mask.coded_names
        names = {
            value: name if normalize_structure_name(name) else coded_names[value] or name
            for value, name in names.items()
        }
    structures = {
        value: structure
        for value, name in names.items()
        if value and (structure := normalize_structure_name(name))
    }
    # A lesion whose name has no organ belongs to the data set's only organ.
    if len(distinct := set(structures.values())) == 1:
        structures |= {
            value: min(distinct)
            for value, name in names.items()
            if re.fullmatch(_LESION_PATTERN, name.lower())
        }
    return structures


def read_header_names(mask: Mask) -> MaskNames:
    """Read names from a SEG, from TotalSegmentator's NIfTI extension or from 3D Slicer's NRRD fields."""
    if isinstance(mask, DicomSeg):
        return mask.names
    if mask.format == "NRRD":
        fields, _ = nrrd.load_nrrd_header(mask.header_file)
        segments = [key.removesuffix("_LabelValue") for key in fields if key.endswith("_LabelValue")]
        return {
            int(fields[f"{segment}_LabelValue"]): fields.get(f"{segment}_Name", "") for segment in segments
        }
    for extension in nifti.load_nifti_header(mask).extensions if mask.format == "NIfTI" else ():
        if b"<LabelTable>" in extension.content:
            try:
                table = ElementTree.fromstring(extension.content.strip(b"\0 "))
                return {int(label.attrib["Key"]): label.text or "" for label in table.iter("Label")}
            except (ElementTree.ParseError, KeyError, ValueError) as error:
                raise BodyrangeError(
                    "bad_labels", f"{mask.header_file.name}: its LabelTable extension is invalid."
                ) from error
    return {}


def add_header_names(image: Any, names: MaskNames) -> None:
    """Store ``names`` in the nibabel ``image``, in the extension that ``read_header_names`` reads."""
    root = ElementTree.Element("CaretExtension")
    table = ElementTree.SubElement(root, "LabelTable")
    for value, name in names.items():
        ElementTree.SubElement(table, "Label", Key=str(value)).text = "".join(filter(str.isprintable, name))
    image.header.extensions.append(Nifti1Extension(0, ElementTree.tostring(root)))


def _read_dataset_json_names(mask: Path) -> MaskNames:
    files = [
        file for directory in mask.absolute().parents[:2] if (file := directory / DESCRIPTION_NAME).is_file()
    ]
    if not files:
        raise BodyrangeError(
            "bad_labels",
            f"{mask} has no names for its label values. Put a dataset.json in its directory or the parent, "
            'such as {"labels": {"liver": 1, "spleen": 2}}.',
        )
    # If regions share a value, the organ takes precedence over its lesion.
    pairs = sorted(
        read_label_values(files[0]), key=lambda pair: normalize_structure_name(pair[0]) is not None
    )
    return {value: name for name, value in pairs}


@dataclass(frozen=True)
class Segmentation:
    """Masks combined into one label map on a volume's grid."""

    label_map: NDArray[np.uint8]
    """``[z, y, x]``, with the structure numbers of ``bodyrange.models.segmentation``."""
    unmasked_organs: tuple[str, ...]
    """Organs that the masks do not define, so their absence from ``label_map`` means nothing."""


def read_segmentation(
    paths: Sequence[Path], series: Series, volume: Volume, names: MaskNames | None = None
) -> Segmentation:
    """Read masks and resample them to the grid of ``volume``.

    Args:
        paths: Each a directory with one binary mask per structure, a label map or a DICOM SEG.
        series: The scan that the masks belong to.
        volume: The volume that was read from ``series``.
        names: Structure name of each value, for a label map whose header has none.

    Raises:
        BodyrangeError: A mask is unreadable, contradicts the scan's geometry or names no known structure.
    """
    label_map, structure_names = np.zeros(volume.hu.shape, np.uint8), set()
    sampler = _MaskSampler(series, volume)
    for path in paths:
        if path.is_dir():
            for file in iter_volume_paths(path):
                if structure_name := normalize_structure_name(get_case_name(file.name)):
                    mask = read_mask(file)
                    label_map[sampler.sample(mask, mask.read_values()) > 0.5] = STRUCTURE_LABELS[
                        structure_name
                    ]
                    structure_names.add(structure_name)
        else:
            mask = read_mask(path)
            structures = _map_mask_values(mask, path, names)
            values = mask.read_values(structures) if isinstance(mask, DicomSeg) else mask.read_values()
            values = sampler.sample(mask, values).round()
            for value, structure in structures.items():
                label_map[values == value] = STRUCTURE_LABELS[structure]
            structure_names.update(structures.values())
    if not structure_names:
        raise BodyrangeError("bad_labels", f"{paths[0]} contains no supported organ, vertebra or bone.")
    return Segmentation(label_map, _list_unmasked_organs(structure_names))


class _MaskSampler:
    """Sample masks at a volume's pixels by nearest neighbour, caching the indices for the last grid."""

    def __init__(self, series: Series, volume: Volume) -> None:
        assert series.stack
        scan = series.instances[0].volume_header or DicomVolume.from_stack(series.stack)
        self._series, self._scan_grid, self._volume = series, scan.grid if scan else None, volume
        self._grid: VoxelGrid | None = None
        self._flat_indices = np.empty(0, np.int64)

    def sample(self, mask: Mask, values: NDArray) -> NDArray:
        """Return ``values``, which were read from ``mask``, at the pixels of the volume."""
        if values.shape != mask.grid.shape:
            raise BodyrangeError("bad_labels", f"{mask.name} has several layers. Save it as one label map.")
        try:
            grid = register_mask(mask, self._series, self._scan_grid)
        except BadMaskError as error:
            raise BodyrangeError("bad_labels", error.message) from error
        if self._grid is None or not self._grid.is_same_grid(grid):
            self._grid, self._flat_indices = grid, self._compute_flat_indices(grid)
        if self._flat_indices.max() < 0:
            raise BodyrangeError(
                "bad_labels", f"{mask.name} does not overlap its scan: their geometries differ."
            )
        return np.where(self._flat_indices < 0, 0, values.ravel("F")[self._flat_indices])

    def _compute_flat_indices(self, grid: VoxelGrid) -> NDArray[np.int64]:
        """Return the flat file-order index of the voxel nearest to each pixel, or -1 outside ``grid``."""
        volume = self._volume
        to_index = np.linalg.inv(grid.affine[:, :3])
        steps = np.tensordot(to_index @ (PIXEL_MM * volume.axes).T, np.indices(volume.hu.shape[1:]), 1)
        flat_indices = np.empty(volume.hu.shape, np.int64)
        for image, z_mm in zip(flat_indices, volume.z_mm, strict=True):
            corner = to_index @ (volume.get_position_mm(z_mm, 0, 0) - grid.affine[:, 3])
            indices = np.floor(steps + corner[:, None, None] + 0.5).astype(np.int64)
            inside = ((indices >= 0) & (indices < np.array(grid.shape)[:, None, None])).all(axis=0)
            image[:] = np.where(inside, np.ravel_multi_index(tuple(indices), grid.shape, "clip", "F"), -1)
        return flat_indices


def _list_unmasked_organs(structure_names: Iterable[str]) -> tuple[str, ...]:
    organs = {"kidneys" if name.endswith("_kidney") else name for name in structure_names}
    return tuple(name for name in ORGANS if name not in organs)
