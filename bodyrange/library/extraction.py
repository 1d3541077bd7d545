"""The work of ``bodyrange extract`` on one series: label it, test the filters, and write its crops.

It runs in a worker, so its arguments are picklable and its output paths are allocated beforehand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, Series
from bodyrange.io.dicom_volume import DicomVolume
from bodyrange.io.grids import orthogonalize_grid
from bodyrange.io.masks import Mask, iter_volume_paths, read_mask, register_mask
from bodyrange.io.volume_header import VolumeHeader, VoxelGrid
from bodyrange.labels.cropping import CropOptions, CropRegion, get_crop_origin
from bodyrange.labels.export import (
    OutputDirectory,
    export_cropped_dicom,
    export_cropped_volume,
    export_enriched,
    replace_format_suffix,
)
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import has_unlocated_frames
from bodyrange.labels.voxel_crop import VoxelCrop, build_mask_image, find_voxel_crop, get_mask_slices
from bodyrange.library.batch import BatchResult, Labeller
from bodyrange.library.manifest import MASK_SEPARATOR, Outcome, Row

NIFTI_SUFFIX = ".nii.gz"
_REFERENCING_MODALITIES = ("SEG", "RTSTRUCT", "RTPLAN", "RTDOSE", "REG", "SR", "KO", "PR")
"""Objects that refer to images by UID, which a crop to a box changes."""


class MaskPlan(NamedTuple):
    """A mask file, or a directory of them, and its output path."""

    source: Path
    output: Path
    is_converted: bool
    """Whether to write it as NIfTI on the grid of the scan's crop, instead of in its own format."""


@dataclass(frozen=True)
class CropPlan:
    """One part to extract from one series."""

    options: CropOptions
    filters: Filters | None
    row: Row
    """The cells of the manifest row that are known from the headers."""
    output: Path
    masks: Sequence[MaskPlan]
    needs_mask: bool
    exclusion: str | None = None
    """Why another series of the study was chosen, if one was."""


class CropResult(NamedTuple):
    """A manifest row, and a line for the terminal."""

    row: Row
    summary: str


class _RegisteredMask(NamedTuple):
    mask: Mask
    grid: VoxelGrid
    output: Path
    is_converted: bool


class _Excluded(Exception):
    """The series is excluded for a part. The argument is the reason."""


@dataclass(frozen=True)
class SeriesExtractor:
    """Writes the crops of a series into ``outputs``."""

    outputs: OutputDirectory
    to_nifti: bool = False
    box_dicom: bool = False
    """Whether DICOM output is cropped in-plane too."""
    replace_tags: bool = False
    """Whether to replace a contradicted BodyPartExamined."""

    def extract_parts(
        self,
        series: Series,
        plans: Sequence[CropPlan],
        labelled: BatchResult | None,
        labeller: Labeller,
        *,
        is_dry_run: bool = False,
    ) -> tuple[BatchResult, list[CropResult]]:
        """Return the label of ``series``, which is ``labelled`` if given, and the result of each plan.

        A dry run makes every check that needs only the label and the headers, and writes nothing.
        """
        labelled = labelled or labeller.try_label_series(series)
        return labelled, [self._try_extract_part(series, labelled, plan, is_dry_run) for plan in plans]

    def _try_extract_part(
        self, series: Series, labelled: BatchResult, plan: CropPlan, is_dry_run: bool
    ) -> CropResult:
        label, selector = labelled.label, plan.options.part_selector
        coverage = selector.get_coverage(label) if label.status == "located" else None
        row = plan.row | {"status": label.status, "bank": label.bank or ""}
        row |= {"coverage": coverage or "", "contrast": label.contrast or ""}
        outcome: Outcome
        try:
            summary = self._extract_part(series, None if labelled.error else label, plan, row, is_dry_run)
            is_cropped = label.status == "located" and not selector.get_unsearched_reason(label)
            outcome = "cropped" if is_cropped else "uncropped"
        except _Excluded as exclusion:
            outcome, row["reason"], summary = "excluded", str(exclusion), f"excluded. {exclusion}"
        except BodyrangeError as error:
            outcome, row["reason"], summary = "failed", error.message, ""
        if labelled.error:
            outcome, row["reason"], summary = "failed", f"It is not labelled: {labelled.error}", ""
        return CropResult(row | {"outcome": outcome}, summary)

    def _extract_part(
        self, series: Series, label: Label | None, plan: CropPlan, row: Row, is_dry_run: bool
    ) -> str:
        """Write the crop and its masks, record them in ``row``, and return a summary."""
        header = series.instances[0].volume_header if series.instances else None
        region = self._choose_region(series, label, plan, is_volume_output=self.to_nifti or bool(header))
        crop = find_voxel_crop(series, label, region)
        if header and crop is None:
            raise _Excluded(f"The series does not show {plan.options.part_selector.name}.")
        if self.to_nifti:
            _check_convertible(crop, plan)
        masks = self._register_masks(series, crop, plan)
        if is_dry_run:
            return ""
        # Read the scan before writing its masks, and write it last, so that no output lacks its counterpart.
        image = crop.build_image() if crop and self.to_nifti else None
        for mask in masks:
            self._write_mask(mask, crop, region)
        if crop and (image or header):
            summary = self._write_volume(crop, image, plan.output, row)
        else:
            summary = self._write_dicom(series, label, region, crop, plan, row)
        row["output"] = self._get_relative_name(plan.output)
        row["masks"] = MASK_SEPARATOR.join(self._get_relative_name(mask.output) for mask in plan.masks)
        return f"{summary} With {len(masks)} mask{'s' * (len(masks) > 1)}." if masks else summary

    def _choose_region(
        self, series: Series, label: Label | None, plan: CropPlan, *, is_volume_output: bool
    ) -> CropRegion:
        """Return the region to keep. Raises ``_Excluded`` if the series is excluded."""
        if not series.instances or (label is None and (self.to_nifti or plan.filters)):
            raise _Excluded("The series is unreadable.")
        if label and label.status == "unsupported" and self.to_nifti:
            raise _Excluded(label.reason)
        if series.mr_stacks and self.to_nifti:
            raise _Excluded("An MR series in DICOM is not converted to NIfTI.")
        if label and plan.filters:
            _check_filters(label, plan.filters)
        if self.box_dicom and series.instances[0].modality in _REFERENCING_MODALITIES:
            raise _Excluded(
                f"This {series.instances[0].modality} object refers to the uncropped images. "
                "To crop a SEG with its scan, pass it as --mask."
            )
        selector = plan.options.part_selector
        region = (
            plan.options if is_volume_output or self.box_dicom else CropOptions(selector, False)
        ).get_region(label)
        # Slices of unknown position may show a part that the label lacks. Only DICOM output can keep them.
        if region is None and not is_volume_output and label and has_unlocated_frames(label):
            region = CropRegion()
        if region is None:
            raise _Excluded(f"The series does not show {selector.name}.")
        if plan.exclusion:
            raise _Excluded(plan.exclusion)
        return region

    def _register_masks(
        self, series: Series, crop: VoxelCrop | None, plan: CropPlan
    ) -> list[_RegisteredMask]:
        if plan.needs_mask and not plan.masks:
            raise BodyrangeError(
                "bad_mask",
                "It has no mask with a matching name or in the same directory, and no DICOM SEG refers to it.",
            )
        masks = []
        for source, output, is_converted in plan.masks:
            for path in iter_volume_paths(source):
                self.outputs.register_inputs([InputFile.from_source(path)])
                mask, target = read_mask(path), output / path.relative_to(source)
                grid = register_mask(mask, series, crop.source.grid if crop else None)
                if is_converted and source.is_dir():
                    target = replace_format_suffix(target, NIFTI_SUFFIX)
                masks.append(_RegisteredMask(mask, grid, target, is_converted))
        return masks

    def _write_mask(self, registered: _RegisteredMask, crop: VoxelCrop | None, region: CropRegion) -> None:
        mask, grid, output, is_converted = registered
        region = crop.region if crop else region
        if isinstance(mask, VolumeHeader) and not is_converted:
            export_cropped_volume(mask, get_mask_slices(region, grid, mask.name), output, self.outputs)
            return
        target = crop.grid if crop else grid.crop(get_mask_slices(region, grid, mask.name))
        self._write_image(build_mask_image(mask, grid, orthogonalize_grid(target)), output)

    def _write_image(self, image: Any, output: Path) -> None:
        with self.outputs.write_atomically(output) as temp_path:
            image.to_filename(temp_path)

    def _write_volume(self, crop: VoxelCrop, image: Any, output: Path, row: Row) -> str:
        notes = [crop.region.warning]
        if image:
            self._write_image(image, output)
            if crop.is_sheared:
                notes.append("Each slice is shifted by whole pixels, to remove the shear of gantry tilt.")
        else:
            assert isinstance(crop.source, VolumeHeader)
            export_cropped_volume(crop.source, crop.slices, output, self.outputs)
        if crop.is_resampled:
            notes.append("The slice spacing varies, so each position of an even grid has the nearest slice.")
        if crop.acquisition_count > 1:
            notes.append(f"Only one of the series' {crop.acquisition_count} acquisitions is converted.")
        if crop.is_truncated:
            row["coverage"] = "partial"
        row |= _build_voxel_cells(crop) | {"reason": " ".join(filter(None, notes))}
        sizes = (" × ".join(map(str, grid.shape)) for grid in (crop.grid, crop.source.grid))
        return f"{' of '.join(sizes)} voxels. {row['reason']}".strip()

    def _write_dicom(
        self,
        series: Series,
        label: Label | None,
        region: CropRegion,
        crop: VoxelCrop | None,
        plan: CropPlan,
        row: Row,
    ) -> str:
        selector = plan.options.part_selector
        if region.box_mm is not None:
            copied = export_cropped_dicom(series, region, selector, plan.output, self.outputs)
        else:
            copied = export_enriched(
                series, label, selector, plan.output, self.outputs, replace=self.replace_tags
            )
        if not copied.frame_count:
            raise _Excluded(f"The series does not show {selector.name}.")
        if crop and crop.acquisition_count == 1 and copied.frame_count == crop.grid.shape[2]:
            is_approximate = crop.is_resampled or (crop.is_sheared and region.box_mm is not None)
            row |= {} if is_approximate else _build_voxel_cells(crop)
        row["reason"] = region.warning or copied.warning or ""
        return copied.format_summary(label)

    def _get_relative_name(self, output: Path) -> str:
        return output.relative_to(self.outputs.path).as_posix()


def _check_filters(label: Label, filters: Filters) -> None:
    """Raise ``_Excluded`` with the first filter that ``label`` does not match."""
    for criterion in filters.criteria:
        if not criterion.matches(label):
            values = " or ".join(map(str, criterion.values))
            actual = criterion.get_actual(label)
            if criterion.name == "part" and actual is None:
                cause = f"The series does not show {values}."
            elif criterion.name == "part" and not criterion.is_negated:
                cause = f"The coverage of {values} is {actual}, not {' or '.join(criterion.coverages)}."
            else:
                actual_text = "empty" if actual is None else actual
                cause = (
                    f"The filter {criterion.filter_name}={values} does not match: the value is {actual_text}."
                )
            if criterion.is_anatomical and label.status != "located":
                cause = f"The label is {label.status}. {label.reason}"
            raise _Excluded(cause)


def _check_convertible(crop: VoxelCrop | None, plan: CropPlan) -> None:
    """Raise an exception if the crop cannot be written as NIfTI without inventing or misplacing slices."""
    if crop is None:
        raise _Excluded("The slices do not lie on one regular grid, which a NIfTI file requires.")
    if isinstance(crop.source, DicomVolume) and (gap := crop.source.describe_missing_slices(crop.slices)):
        raise _Excluded(gap)
    criteria = plan.filters.criteria if plan.filters else []
    if crop.is_truncated and any("partial" not in item.coverages for item in criteria if item.name == "part"):
        raise _Excluded("No single acquisition of the series contains the complete part.")


def _build_voxel_cells(crop: VoxelCrop) -> Row:
    triples = {
        "offset": get_crop_origin(crop.slices),
        "size": crop.grid.shape,
        "source_size": crop.source.grid.shape,
    }
    return {
        f"{name}_{axis}": str(number)
        for name, numbers in triples.items()
        for axis, number in zip("ijk", numbers, strict=True)
    }
