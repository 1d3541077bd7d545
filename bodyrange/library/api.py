"""The public functions of the ``bodyrange`` package, documented in docs/guides/library.md."""

import filecmp
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args, overload

lazy import pandas

from bodyrange.errors import BodyrangeError
from bodyrange.io import DiscoveryResult, Series, find_series
from bodyrange.labels import alignment
from bodyrange.labels.cropping import CropOptions
from bodyrange.labels.csv_export import build_csv_row, list_csv_columns
from bodyrange.labels.export import list_series_files
from bodyrange.labels.pipeline import build_header_fields
from bodyrange.labels.preview import PreviewViews, render_preview
from bodyrange.labels.schema import Label, LabellingResult, Method
from bodyrange.library.batch import Labeller, LabellingBatch
from bodyrange.library.inputs import PathsInput, Spacing, crop_mask, crop_scan, get_single_series, wrap_input
from bodyrange.modalities import MODALITIES, Modality
lazy from bodyrange.library import uncropping

AnyPath = str | os.PathLike[str]
_MAX_LABEL_OVERHANG_MM = 1.0
"""How far the z range of a label may extend beyond its scan, through rounding."""


class BodyrangeWarning(UserWarning):
    """A result differs from the request, such as a scan returned uncropped or a skipped file."""


def label(
    scan: Any,
    *,
    spacing_mm: Spacing | None = None,
    bank: AnyPath | None = None,
    method: Method = "default",
    wrists: bool = False,
    modality: Modality | None = None,
) -> Label:
    """Determine which part of the body one scan shows.

    Args:
        scan: One or more paths, a nibabel or SimpleITK image, pydicom datasets, or an array of Hounsfield
            units. An array is ``[z, y, x]``: z towards the head, y towards the back, x towards the left.
        spacing_mm: The voxel spacing ``(z, y, x)``. Required for an array, and not allowed otherwise.
        bank: The path of a custom bank, or None for the shipped one.
        method: The matching method: ``"default"``, ``"paper"`` or ``"dtw"``.
        wrists: Whether to detect wrists too.
        modality: ``"MR"`` if a volume file, image or array is MR; by default, CT. DICOM states its own.

    Returns:
        The label. Its status is ``unsupported`` if the scan is neither a CT volume nor MR.

    Raises:
        BodyrangeError: If ``scan`` contains no series or several, or cannot be read.
    """
    scan_input = wrap_input(scan, spacing_mm)
    series = get_single_series(_warn_of_failures(scan_input.find_series()))
    result = _make_labeller(bank, method, wrists, modality).label_series(series)
    if isinstance(scan_input, PathsInput):
        return _attach_file_preview(result.label, series)
    return _attach_volume_preview(_set_source_path(result.label, getattr(scan_input, "path", None)), result)


def label_all(
    paths: AnyPath | Iterable[AnyPath],
    *,
    bank: AnyPath | None = None,
    method: Method = "default",
    wrists: bool = False,
    modality: Modality | None = None,
    jobs: int | None = None,
) -> Iterator[Label]:
    """Yield the label of every series in files, directories and archives.

    An unreadable series gets an ``unsupported`` label with the cause. Any other unreadable file causes a
    ``BodyrangeWarning``.

    Args:
        paths: One or more paths to search.
        bank: The path of a custom bank, or None for the shipped one.
        method: The matching method: ``"default"``, ``"paper"`` or ``"dtw"``.
        wrists: Whether to detect wrists too.
        modality: ``"MR"`` if a volume file, image or array is MR; by default, CT. DICOM states its own.
        jobs: The number of CPU cores to use, or None for all.
    """
    scan_input = wrap_input(paths)
    if not isinstance(scan_input, PathsInput):
        raise TypeError("label_all takes paths. For scans in memory, call bodyrange.label on each.")
    if not scan_input.paths:
        return
    with LabellingBatch(scan_input.paths, _make_labeller(bank, method, wrists, modality), jobs) as batch:
        for series, result in batch.iter_results():
            yield _attach_file_preview(result.label, series)
        for entry in batch.list_failures():
            warnings.warn(f"{entry.file}: {entry.reason}", BodyrangeWarning, stacklevel=2)


def table(labels: Label | Iterable[Label]) -> pandas.DataFrame:
    """Return a DataFrame with one row per label and the columns of ``bodyrange label --csv``."""
    rows = map(build_csv_row, [labels] if isinstance(labels, Label) else labels)
    data_frame = pandas.DataFrame([list(row.values()) for row in rows], columns=list_csv_columns())
    return data_frame.astype(
        {name: float for name in data_frame if name.endswith("_mm") or name.startswith("coordinate_")}
    )


@overload
def crop(
    image: Any,
    part: list[str] | tuple[str, ...],
    *,
    masks: Sequence[Any] | None = ...,
    margin_mm: float | None = ...,
    box: bool = ...,
    label: Label | None = ...,
    spacing_mm: Spacing | None = ...,
    bank: AnyPath | None = ...,
    modality: Modality | None = ...,
) -> dict[str, Any]: ...


@overload
def crop(
    image: AnyPath,
    part: str,
    *,
    margin_mm: float | None = ...,
    box: bool = ...,
    label: Label | None = ...,
    bank: AnyPath | None = ...,
    modality: Modality | None = ...,
) -> Any: ...


@overload
def crop[ImageType](
    image: ImageType,
    part: str,
    *,
    margin_mm: float | None = ...,
    box: bool = ...,
    label: Label | None = ...,
    spacing_mm: Spacing | None = ...,
    bank: AnyPath | None = ...,
    modality: Modality | None = ...,
) -> ImageType: ...


@overload
def crop(
    image: Any,
    part: str,
    *,
    masks: Sequence[Any],
    margin_mm: float | None = ...,
    box: bool = ...,
    label: Label | None = ...,
    spacing_mm: Spacing | None = ...,
    bank: AnyPath | None = ...,
    modality: Modality | None = ...,
) -> tuple[Any, list[Any]]: ...


def crop(
    image: Any,
    part: str | Sequence[str],
    *,
    masks: Sequence[Any] | None = None,
    margin_mm: float | None = None,
    box: bool = True,
    label: Label | None = None,
    spacing_mm: Spacing | None = None,
    bank: AnyPath | None = None,
    modality: Modality | None = None,
) -> Any:
    """Crop a scan to a body part, preserving its voxel values and updating its geometry.

    If the scan is MR or is not ``located``, it is returned uncropped, with a ``BodyrangeWarning``.

    Args:
        image: A scan in any form that ``label`` accepts.
        part: For example ``"liver"``, ``"T12..L5"``, ``"L3.centre"`` or ``"0.62..0.85"``.
            ``"liver+spleen"`` gives one crop that contains both, and a list gives one crop per item.
        masks: Masks to crop in the same way: images, paths, or arrays indexed like the scan.
        margin_mm: The margin around the part. For a box, None selects margins that should contain the organ.
        box: Whether to crop an organ to its box. Otherwise, and for other parts, full slices are kept.
        label: The label of ``image``, to avoid computing it again.
        spacing_mm: The voxel spacing ``(z, y, x)``. Required for an array, and not allowed otherwise.
        bank: The path of a custom bank, or None for the shipped one.
        modality: ``"MR"`` if a volume file, image or array is MR; by default, CT. DICOM states its own.

    Returns:
        The cropped scan, of the same type as ``image``; a path gives a nibabel image or pydicom datasets.
        With ``masks``, a tuple of the cropped scan and the list of cropped masks. If ``part`` is a list,
        a dict of these results by part.

    Raises:
        BodyrangeError: If a part is not in view, the scan cannot be read, or ``label`` or a mask belongs
            to another scan.
    """
    if masks is not None and not isinstance(masks, list | tuple):
        raise TypeError("masks must be a list or a tuple, even for a single mask.")
    parts = [part] if isinstance(part, str) else part
    options_by_part = {name: CropOptions.parse(name, use_box=box, margin_mm=margin_mm) for name in parts}
    scan = wrap_input(image, spacing_mm)
    series = get_single_series(_warn_of_failures(scan.find_series()))
    if label is None:
        needs_wrists = any(options.part_selector.needs_wrists for options in options_by_part.values())
        label = _make_labeller(bank, "default", needs_wrists, modality).label_series(series).label
    elif mismatch := _describe_mismatch(label, series, getattr(scan, "path", None)):
        raise BodyrangeError("wrong_label", f"label belongs to another scan: {mismatch}.")
    results = {}
    for name, options in options_by_part.items():
        if (region := options.get_region(label)) is None:
            raise BodyrangeError(
                "part_not_found", f"The scan does not show {name}: it is {label.body_part.found}."
            )
        if region.warning:
            warnings.warn(region.warning, BodyrangeWarning, stacklevel=2)
        results[name] = crop_scan(scan, series, label, options, region)
        if masks is not None:
            results[name] = results[name], [crop_mask(mask, scan, series, label, region) for mask in masks]
    return results[part] if isinstance(part, str) else results


def _describe_mismatch(label: Label, series: Series, image_path: str | None) -> str | None:
    """Return the evidence that ``label`` is not of ``series``, whose nibabel image has ``image_path``."""
    if label.series_uid and series.series_uid:
        is_same = label.series_uid == series.series_uid
        return None if is_same else f"its series UID is {label.series_uid}, not {series.series_uid}"
    facts = build_header_fields(series)["series"]
    path = image_path or (series.source if facts.file_name else None)
    if path and label.source and label.series.file_name:
        with suppress(OSError):  # The labelled file may have been moved since.
            if not filecmp.cmp(label.source, path):
                return f"it is the label of {label.source}, which differs from {path}"
    ranges_mm = [bounds for instance in series.instances if (bounds := instance.z_range_mm)]
    # The z range of an MR label includes the tilt of its slices.
    if label.z_mm and ranges_mm and not label.acquisitions and label.series.modality != "MR":
        bottom, top = min(ranges_mm)[0], max(top for _, top in ranges_mm)
        if max(bottom - label.z_mm.bottom, label.z_mm.top - top) > _MAX_LABEL_OVERHANG_MM:
            return (
                f"it spans z = {label.z_mm.bottom:g} to {label.z_mm.top:g} mm, not {bottom:g} to {top:g} mm"
            )
    # The image count of a DICOM series includes localizers, which its conversion to a volume lacks.
    is_same_kind = not (label.series_uid or series.series_uid)
    for name in ("field_of_view_mm", "images") if is_same_kind else ("field_of_view_mm",):
        expected, actual = getattr(label.series, name), getattr(facts, name)
        if expected and actual and abs(expected - actual) > 0.5:
            return f"its series.{name} is {expected:g}, not {actual:g}"
    return None


def uncrop(prediction: Any, reference: Any, *, series_uid: str | None = None, fill_value: float = 0) -> Any:
    """Place a prediction on a crop back on the voxel grid of the scan that was cropped.

    The prediction's geometry gives its position. If it has other voxel sizes, the nearest voxel is used.

    Args:
        prediction: A nibabel or SimpleITK image, or the path of a volume. It may have several channels.
        reference: The uncropped scan: such an image, pydicom datasets, or the path of a volume or of DICOM.
        series_uid: Selects a series if ``reference`` contains several.
        fill_value: The value of the voxels outside the prediction.

    Returns:
        An image with the shape and geometry of ``reference`` and the data type of ``prediction``: a
        SimpleITK image if ``prediction`` is one, otherwise a nibabel image.

    Raises:
        BodyrangeError: If the geometries show that ``prediction`` is not of a crop of ``reference``.
    """
    return uncropping.place_prediction(prediction, reference, series_uid, fill_value)


def align(
    first: Any,
    second: Any,
    *,
    spacing_mm: tuple[Spacing | None, Spacing | None] = (None, None),
    bank: AnyPath | None = None,
) -> alignment.Alignment:
    """Find the z in the second scan that shows the same body level as each z in the first.

    Args:
        first: A scan in any form that ``label`` accepts.
        second: Another scan, in any such form.
        spacing_mm: For each of the two scans, its spacing if it is an array, otherwise None.
        bank: The path of a custom bank, or None for the shipped one.

    Raises:
        BodyrangeError: If the scans do not overlap, or one is not a CT volume.
    """
    if len(spacing_mm) != 2:
        raise ValueError("spacing_mm must have two entries: a spacing, or None, for each scan.")

    def label_scan(scan: Any, scan_spacing_mm: Spacing | None) -> LabellingResult:
        if isinstance(scan, Label):
            raise TypeError("first and second must be scans, not labels: align compares their pixel data.")
        return _make_labeller(bank, "default", wrists=False).label_series(
            get_single_series(wrap_input(scan, scan_spacing_mm).find_series())
        )

    return alignment.align_series(label_scan(first, spacing_mm[0]), label_scan(second, spacing_mm[1]))


def _make_labeller(
    bank: AnyPath | None, method: Method, wrists: bool, modality: Modality | None = None
) -> Labeller:
    if modality not in (None, *MODALITIES):
        raise ValueError(f"modality must be 'CT', 'MR' or None, not {modality!r}.")
    if method not in get_args(Method):
        raise ValueError(f"method must be 'default', 'paper' or 'dtw', not {method!r}.")
    return Labeller(Path(bank).expanduser() if bank else None, method, wrists, modality=modality)


def _warn_of_failures(discovery: DiscoveryResult) -> DiscoveryResult:
    """Warn of each unreadable file that neither a label nor an error will report. Return ``discovery``."""
    reported_files = {name for series in discovery.series for name in series.damage}
    for entry in discovery.skipped:
        if discovery.series and entry.is_failure and entry.file not in reported_files:
            warnings.warn(f"{entry.file}: {entry.reason}", BodyrangeWarning, stacklevel=3)
    return discovery


def _set_source_path(label: Label, path: str | None) -> Label:
    """Set the source of an in-memory scan's label to ``path``: the file it was loaded from, if any."""
    metadata = label.series.model_copy(update={"file_name": Path(path).name if path else None})
    return label.model_copy(update={"source": path, "series": metadata})


def _attach_volume_preview(label: Label, result: LabellingResult) -> Label:
    """Attach a notebook preview that retains two sections instead of the volume of ``result``."""
    views = PreviewViews.from_result(result)
    return label.with_preview(partial(render_preview, views)) if views else label


def _attach_file_preview(label: Label, series: Series) -> Label:
    """Attach a notebook preview that reads the files of ``series`` again when it is displayed."""
    if label.status == "unsupported":
        return label
    paths = list(dict.fromkeys(file.path for file in list_series_files(series) if file.path))
    return label.with_preview(partial(_render_from_files, Path.cwd(), paths, _get_series_key(series)))


def _render_from_files(
    working_directory: Path, paths: list[Path], series_key: object, label: Label
) -> bytes | None:
    """Render the preview. Return None if the files are unreadable, so that the notebook shows text."""
    for series in find_series([working_directory / path for path in paths], limit_per_archive=True).series:
        if series.instances and _get_series_key(series) == series_key:
            try:
                if label.series.modality == "MR":
                    return render_preview(
                        PreviewViews.from_mr(series.with_modality("MR").read_mr()[0]), label
                    )
                return render_preview(PreviewViews.from_volume(series.read()[0]), label)
            except BodyrangeError:
                break
    return None


def _get_series_key(series: Series) -> object:
    """Return a key that distinguishes ``series`` from the other series in an archive."""
    first_instance = series.instances[0]
    return first_instance.sop_uid, first_instance.file.member and first_instance.file.member.filename
