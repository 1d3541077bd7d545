"""A series of one patient: its metadata, its volume on demand, and image comparison of its slices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.io.files import SkippedFile
from bodyrange.io.instance import Instance, PatientInfo, SeriesMetadata
from bodyrange.io.intensity import NON_CT_MIN_HU
from bodyrange.io.mr_stacks import build_mr_stacks, select_mr_frames
from bodyrange.io.reasons import Reason, ReasonCode
from bodyrange.io.stacks import Slice, SliceStack, build_main_stack, build_stack, count_radial_planes
from bodyrange.label_warnings import LabelWarning
from bodyrange.limits import Limits
from bodyrange.modalities import Modality
from bodyrange.models.volume import STEP_MM, OrientedVolume, Volume
lazy from bodyrange.io.assembly import assemble_volume  # Imports Numba, which reading headers does not need.
lazy from bodyrange.io.mr_assembly import assemble_mr_volumes

_MAX_LISTED_DAMAGED_FILES = 20


_CELL_PIXELS = 4
"""Side of the averaged cells: 8 mm, which suppresses noise."""
_TISSUE_THRESHOLDS_HU = (-400, -30)
"""Thresholds between air, fat and other tissue, which contrast agent does not cross."""
_MAX_SAME_LEVEL_DIFFERENCE = 0.12
"""Fraction of body cells that differ between slices about 5 mm apart."""
_MAX_BREATHING_DIFFERENCE = 0.33
"""Fraction of body cells that differ between slices 20 to 30 mm apart."""
_LEVELS_COMPARED, _IMAGES_COMPARED = 4, 7
_MAX_MATCH_DISTANCE_MM = 1.5

_TissueMap = NDArray[np.intp]


@dataclass(frozen=True)
class Series:
    """The instances of one series. Only headers are loaded until ``read`` is called."""

    study_uid: str | None
    series_uid: str | None
    source: str
    """The file, archive or directory that contains all instances."""
    declared_body_part: str | None
    age_years: float | None
    patient: PatientInfo = field(repr=False)
    metadata: SeriesMetadata = field(repr=False)
    """The most common metadata among the slices."""
    unsupported_reason: str | None
    """Why the headers rule out a CT volume, or None. ``get_reason_code`` gives its code."""
    instances: tuple[Instance, ...]
    """The undamaged instances by ascending z, followed by those that are not slices."""
    damage: dict[str, str] = field(repr=False)
    """Description of the damage to each other file, by file name."""
    stack: SliceStack | None = field(repr=False)
    limits: Limits = field(repr=False)
    loader: Callable[[Instance], Instance] | None = field(repr=False)
    mr_stacks: tuple[SliceStack, ...] = field(default=(), repr=False)
    """The slabs of an MR series, the largest first. ``read_mr`` decodes them."""
    non_anatomical_type: str | None = None
    """What the headers declare an MR series to be, such as "a parameter map", unless it shows anatomy."""

    @classmethod
    def from_instances(
        cls,
        instances: Sequence[Instance],
        limits: Limits,
        loader: Callable[[Instance], Instance] | None = None,
    ) -> Series:
        """Build a series from ``instances`` that share a series key.

        Args:
            instances: At least one instance; damaged ones are recorded in ``damage``.
            limits: Limits that ``read`` enforces.
            loader: Fetches an instance's pixel data; None for local files.
        """
        intact = [instance for instance in instances if not instance.damage]
        intact.sort(key=lambda instance: (min(instance.z_mm, default=np.inf), instance.sop_uid or ""))
        damage = {instance.file.name: instance.damage for instance in instances if instance.damage}
        stack = build_main_stack(intact)
        unsupported_reason = None
        if stack and (plane_count := count_radial_planes(intact, stack)):
            unsupported_reason = Reason(
                ReasonCode.NOT_PARALLEL,
                f"The series' images are not parallel, so they form no volume: they have {plane_count} "
                "orientations, as radial reformats do.",
            )
        elif stack and not stack.is_volume:
            unsupported_reason = Reason(
                ReasonCode.TOO_FEW_REFORMATS,
                "The series holds coronal or sagittal images that are too few to form a volume.",
            )
        elif not stack and intact and all(instance.unusable_reason for instance in instances):
            reason = _find_most_common([instance.unusable_reason for instance in intact])
            assert reason
            unsupported_reason = Reason(reason.code, f"The series is {reason}.")
        mr_frames = [] if stack else select_mr_frames([instance for instance in intact if instance.is_dicom])
        described = (
            [instance for instance in intact if instance.frames]
            or [instance for instance, _ in mr_frames]
            or instances
        )
        slices = [instance for instance, _ in stack.slices] if stack else described
        return cls(
            study_uid=instances[0].study_uid,
            series_uid=instances[0].series_uid,
            source=_find_common_source(instances),
            declared_body_part=_find_most_common([instance.declared_body_part for instance in described]),
            age_years=described[0].age_years,
            patient=Counter(instance.patient for instance in slices).most_common(1)[0][0],
            metadata=Counter(instance.metadata for instance in slices).most_common(1)[0][0],
            unsupported_reason=unsupported_reason,
            instances=tuple(intact),
            damage=damage,
            stack=stack,
            limits=limits,
            loader=loader,
            mr_stacks=build_mr_stacks(mr_frames),
            non_anatomical_type=_find_most_common([frame.non_anatomical_type for _, frame in mr_frames]),
        )

    def with_modality(self, modality: Modality | None) -> Series:
        """Return the series as one of ``modality`` if it is a volume file or an array, which states none."""
        if modality is None or not self.instances or self.instances[0].is_dicom:
            return self
        instance = self.instances[0]
        slices = [Slice(instance, f) for f in instance.frames or (item.frame for item in instance.mr_frames)]
        return replace(
            self,
            metadata=self.metadata._replace(modality=modality),
            mr_stacks=(build_stack(slices),) if slices and modality == "MR" else (),
        )

    def list_excluded_files(self) -> list[SkippedFile]:
        """Return the undamaged instances that are not part of the volume."""
        if self.unsupported_reason or not self.stack:
            return []
        used = {id(instance) for instance, _ in self.stack.slices}
        others = [instance for instance in self.instances if id(instance) not in used]
        return [
            SkippedFile(i.file.name, i.unusable_reason or "an image outside its series' volume")
            for i in others
        ]

    def read(
        self, step_mm: float | None = STEP_MM, threads: int | None = None
    ) -> tuple[Volume, list[LabelWarning]]:
        """Decode the volume, and return it with warnings about damaged files, gaps and corrected values.

        Args:
            step_mm: Approximate distance between decoded slices. None uses the default method's step,
                which grows with the scan's length.
            threads: Number of decoding threads; None for one per core.

        Raises:
            BodyrangeError: The series is ``unsupported``, ``unreadable`` or ``too_large``.
        """
        if self.unsupported_reason:
            raise BodyrangeError("unsupported", self.unsupported_reason)
        volume, stack, damage = None, self.stack, dict(self.damage)
        intensity_warnings: Sequence[LabelWarning] = ()
        if stack:
            self._check_extent(stack)
            volume, stack, decoding_damage, intensity_warnings = assemble_volume(
                stack, step_mm, self.loader, threads
            )
            damage |= decoding_damage
        if volume is None or stack is None:
            raise _make_unreadable_error(damage)
        if not self._has_dark_pixels(volume):
            raise BodyrangeError(
                "unsupported",
                Reason(
                    ReasonCode.NOT_HOUNSFIELD,
                    f"The series is not CT in Hounsfield units: its values start at {volume.hu.min()}, "
                    "above fat and air. It may be MR (state the modality), a mask, or CT that was normalised, "
                    "or clipped to a narrow window.",
                ),
            )
        return volume, self._collect_warnings(intensity_warnings, damage, stack)

    def read_mr(self, threads: int | None = None) -> tuple[list[OrientedVolume], list[LabelWarning]]:
        """Decode one image at each position of ``mr_stacks``. The rest is as in ``read``."""
        for stack in self.mr_stacks:
            self._check_extent(stack)
        volumes, decoding_damage = assemble_mr_volumes(self.mr_stacks, self.loader, threads)
        if not volumes:
            raise _make_unreadable_error(decoding_damage)
        return volumes, self._collect_warnings((), self.damage | decoding_damage, self.mr_stacks[0])

    def _collect_warnings(
        self, intensity_warnings: Sequence[LabelWarning], damage: dict[str, str], stack: SliceStack
    ) -> list[LabelWarning]:
        header_warnings = [warning for instance in self.instances for warning in instance.warnings]
        warnings = list(dict.fromkeys([*header_warnings, *intensity_warnings]))
        for name, reason in islice(damage.items(), _MAX_LISTED_DAMAGED_FILES):
            warnings.append(
                LabelWarning("damaged_file", f"{{file}} is damaged and was left out: {reason}.", name)
            )
        if (unlisted_count := len(damage) - _MAX_LISTED_DAMAGED_FILES) > 0:
            warnings.append(
                LabelWarning("damaged_files", f"{unlisted_count} more damaged files were left out.")
            )
        if gaps := stack.describe_gaps():
            warnings.append(LabelWarning("gaps", gaps))
        return warnings

    def _check_extent(self, stack: SliceStack) -> None:
        extent_mm = np.ptp(stack.positions_mm)
        limit_mm = self.limits.max_length_mm if stack.is_axial else self.limits.max_side_mm
        if extent_mm > limit_mm:
            raise BodyrangeError(
                "too_large",
                f"The series' slices span {extent_mm:.0f} mm, and the limit is {limit_mm:g} mm. "
                "Check their ImagePositionPatient.",
            )

    @staticmethod
    def _has_dark_pixels(volume: Volume) -> bool:
        """Return whether any value is clearly negative. MR, PET, masks and unrescaled CT start at zero."""
        rows, columns = volume.hu.shape[1:]
        middle = volume.hu[:, rows // 2], volume.hu[:, :, columns // 2], volume.hu
        return any(part.min() < NON_CT_MIN_HU for part in middle)


def _make_unreadable_error(damage: dict[str, str]) -> BodyrangeError:
    name, reason = next(iter(damage.items()))
    others = f" {len(damage) - 1} more files are damaged." if len(damage) > 1 else ""
    return BodyrangeError("unreadable", f"The series cannot be read. {name} is damaged: {reason}.{others}")


def _find_most_common[Text: str](values: Sequence[Text | None]) -> Text | None:
    counts = Counter(filter(None, values))
    return max(sorted(counts), key=counts.__getitem__, default=None)


def _find_common_source(instances: Sequence[Instance]) -> str:
    if not instances[0].transfer_syntax and len(instances) == 1:
        return instances[0].file.name  # An archive may contain many volumes.
    names = {
        file.name.removesuffix(file.member.filename).rstrip("/") if file.member else file.name
        for file in (instance.file for instance in instances)
    }
    if len(names) == 1:
        return names.pop()
    path_components = zip(*(name.split("/")[:-1] for name in names), strict=False)
    common = takewhile(lambda components: len(set(components)) == 1, path_components)
    return "/".join(components[0] for components in common) or "."


def is_same_anatomy(series: Series, acquisition: SliceStack, other: SliceStack) -> bool:
    """Return whether ``other`` covers ``acquisition`` with similar images, in any contrast phase.

    Both are stacks of ``series``.
    """
    for index in _sample_indices(len(acquisition.slices), _LEVELS_COMPARED):
        distances_mm = np.abs(other.positions_mm - acquisition.positions_mm[index])
        if distances_mm.min() > _MAX_MATCH_DISTANCE_MM:
            return False
        tissues, other_tissues = (
            _classify_tissues(series, acquisition, index),
            _classify_tissues(series, other, int(distances_mm.argmin())),
        )
        if (
            tissues is None
            or other_tissues is None
            or _compute_difference(tissues, other_tissues) > _MAX_SAME_LEVEL_DIFFERENCE
        ):
            return False
    return True


def has_different_anatomy_at_one_position(series: Series, stack: SliceStack) -> bool:
    """Return whether images of ``stack`` at one position show different anatomical levels.

    False for bolus tracking, which repeats one level.
    """
    groups = [
        group
        for group in np.split(np.arange(len(stack.slices)), stack.get_distinct_indices()[1:])
        if len(group) > 1
    ]
    max_size = max(map(len, groups), default=0)
    groups = [group for group in groups if len(group) == max_size]
    for group_index in _sample_indices(len(groups), _LEVELS_COMPARED):
        sorted_indices = sorted(
            groups[group_index].tolist(), key=lambda index: stack.slices[index].instance.number
        )
        tissue_maps = [
            _classify_tissues(series, stack, sorted_indices[i])
            for i in _sample_indices(len(sorted_indices), _IMAGES_COMPARED)
        ]
        images = [image for image in tissue_maps if image is not None]
        max_differences = [max(_compute_difference(image, other) for other in images) for image in images]
        if min(max_differences, default=0) > _MAX_BREATHING_DIFFERENCE:
            return True
    return False


def _sample_indices(count: int, max_count: int) -> list[int]:
    """Return up to ``max_count`` evenly spaced indices from 0 to ``count - 1``."""
    return np.unique(np.linspace(0, count - 1, min(count, max_count)).round().astype(int)).tolist()


def _classify_tissues(series: Series, stack: SliceStack, index: int) -> _TissueMap | None:
    """Classify a slice's cells ``[y, x]`` as air, fat or other tissue; None if it is damaged."""
    volume = assemble_volume(stack.select([index]), None, series.loader, 1)[0]
    if volume is None:
        return None
    rows, columns = (size // _CELL_PIXELS for size in volume.hu.shape[1:])
    cells = volume.hu[0, : rows * _CELL_PIXELS, : columns * _CELL_PIXELS].reshape(
        rows, _CELL_PIXELS, columns, _CELL_PIXELS
    )
    return np.digitize(cells.mean(axis=(1, 3)), _TISSUE_THRESHOLDS_HU)


def _compute_difference(first: _TissueMap, second: _TissueMap) -> float:
    """Return the fraction of body cells that differ, within the central region that both maps cover."""
    shape = np.minimum(first.shape, second.shape)
    first, second = _crop_centre(first, shape), _crop_centre(second, shape)
    return float((first != second).sum() / max(1, np.count_nonzero(first | second)))


def _crop_centre(cells: _TissueMap, shape: NDArray[np.intp]) -> _TissueMap:
    top, left = (cells.shape - shape) // 2
    return cells[top : top + shape[0], left : left + shape[1]]
