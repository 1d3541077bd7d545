"""Group instances into series, attribute damaged files to them, and merge single-slice series."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.io.archives import deduplicate_unsupported_files
from bodyrange.io.files import READ_ERRORS, SkippedFile, iter_chunks
from bodyrange.io.instance import Instance
from bodyrange.io.reasons import ReasonCode, get_cause, get_reason_code
from bodyrange.io.series import Series
from bodyrange.label_warnings import LabelWarning
from bodyrange.limits import Limits

_MIN_MERGED_SLICES = 3
_STEP_TOLERANCE = 0.05
_MAX_STEP_MM = 15.0
_COLLINEARITY_TOLERANCE_MM = 1.0


MAX_FILES_IN_ERROR = 3
"""Maximum number of skipped files that the error lists when no series is found."""
_DIGITS_PATTERN = re.compile("[0-9]+")


@dataclass(frozen=True)
class DiscoveryResult:
    """The series found in an input, and the files that belong to none of their volumes."""

    series: list[Series]
    skipped: list[SkippedFile]

    def require_series(self) -> list[Series]:
        """Return the series; if there are none, raise a ``BodyrangeError`` that lists skipped files."""
        if self.series:
            return self.series
        failed = [skipped for skipped in self.skipped if skipped.is_failure]
        listed = (failed or self.skipped)[:MAX_FILES_IN_ERROR]
        details = "".join(f" {skipped.file}: {skipped.reason.rstrip('.')}." for skipped in listed)
        code = failed[0].code if failed else None
        raise BodyrangeError(code or "no_series", f"No DICOM series or volume could be found.{details}")


def group_instances(
    instances: Iterable[Instance],
    skipped: Iterable[SkippedFile],
    limits: Limits,
    loader: Callable[[Instance], Instance] | None = None,
) -> DiscoveryResult:
    """Group ``instances`` into series, dropping duplicates.

    Args:
        instances: Headers, including those of damaged files.
        skipped: Files that gave no instance.
        limits: Limits that each series enforces when read.
        loader: Fetches pixel data from a PACS. If given, UIDs are trusted to be unique.
    """
    instances, skipped = list(instances), list(skipped)
    uids = Counter(instance.sop_uid for instance in instances)
    shared_uids = set() if loader else {uid for uid, count in uids.items() if count > 1}
    groups: dict[object, list[Instance]] = defaultdict(list)
    file_by_identity: dict[object, str] = {}
    for instance in instances:
        name = instance.file.name
        if instance.damage:
            skipped.append(SkippedFile.from_damage(name, instance.damage))
            if not instance.series_key:
                continue
        elif instance.sop_uid:
            identity = (instance.series_key, instance.sop_uid, _get_duplicate_key(instance, shared_uids))
            if identity in file_by_identity:
                skipped.append(SkippedFile(name, f"the same instance as {file_by_identity[identity]}"))
                continue
            file_by_identity[identity] = name
        groups[instance.series_key].append(instance)

    merged_groups = list(groups.values()) if loader else _merge_single_slices(list(groups.values()))
    series_list = [Series.from_instances(group, limits, loader) for group in merged_groups]
    _assign_damage_by_directory(series_list, skipped)
    _assign_damage_by_name(series_list, skipped)
    excluded = [entry for series in series_list for entry in series.list_excluded_files()]
    return DiscoveryResult(series_list, deduplicate_unsupported_files(skipped) + excluded)


def _get_duplicate_key(instance: Instance, shared_uids: set[str | None]) -> object:
    """Return what a duplicate shares besides its UID, as some anonymisers give all images one UID."""
    if instance.sop_uid not in shared_uids:
        return None
    if instance.frames:
        return instance.frames[0], instance.acquisition_number, instance.number
    digest = hashlib.sha256()
    try:
        with instance.file.open() as stream:
            for chunk in iter_chunks(stream):
                digest.update(chunk)
    except READ_ERRORS:
        return instance.file.name
    return digest.digest()


def _assign_damage_by_directory(series_list: list[Series], skipped: list[SkippedFile]) -> None:
    """Attribute a file that is too damaged to identify its series to each DICOM series in its directory."""
    attributed = {name for series in series_list for name in series.damage}
    orphans: dict[str, list[SkippedFile]] = defaultdict(list)
    for entry in skipped:
        if (
            entry.code in ("damaged", "unreadable", "too_large", "invalid_uid")
            and entry.file not in attributed
        ):
            orphans[entry.directory].append(entry)
    for series in series_list if orphans else ():
        for directory in {i.file.directory for i in series.instances if i.sop_uid}:
            series.damage.update({e.file: get_cause(e.reason) for e in orphans.get(directory, ())})


def _assign_damage_by_name(series_list: list[Series], skipped: list[SkippedFile]) -> None:
    """Attribute an empty or non-DICOM file to a series that has a gap and similarly named files."""
    files_by_pattern: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in skipped:
        if get_reason_code(entry.reason) == ReasonCode.UNRECOGNIZED_FILE:
            files_by_pattern[_get_name_pattern(entry.file)][entry.file] = f"it is {entry.reason}"
    for series in series_list if files_by_pattern else ():
        patterns = files_by_pattern.keys() & {
            _get_name_pattern(i.file.name) for i in series.instances if i.sop_uid
        }
        if patterns and series.stack and series.stack.describe_gaps():
            for pattern in sorted(patterns):
                series.damage.update(files_by_pattern[pattern])


def _get_name_pattern(name: str) -> str:
    directory, _, base_name = name.rpartition("/")
    return f"{directory}/{_DIGITS_PATTERN.sub('0', base_name)}"


def get_merge_key(instance: Instance) -> Hashable | None:
    """Return a key that is equal for slices that may belong to one scan, regardless of their UIDs.

    Returns None unless ``instance`` is an undamaged single slice with a series UID.
    """
    if not instance.series_uid or len(instance.frames) != 1 or instance.damage:
        return None
    metadata = instance.metadata
    return (
        instance.patient,
        metadata.accession,
        metadata.number,
        metadata.description,
        instance.frames[0].plane,
    )


def _merge_single_slices(groups: list[list[Instance]]) -> list[list[Instance]]:
    """Merge single-slice groups that form a stack, as when an anonymiser gave each slice a series UID.

    The slices must share a study or, since some tools also replace that UID per slice, a directory.
    """
    return _merge_within_scope(_merge_within_scope(groups, _get_study_uid), _get_directory)


def _get_study_uid(instance: Instance) -> Hashable:
    return instance.study_uid


def _get_directory(instance: Instance) -> Hashable:
    return instance.file.directory


def _merge_within_scope(
    groups: list[list[Instance]], get_scope: Callable[[Instance], Hashable]
) -> list[list[Instance]]:
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for index, (first, *others) in enumerate(groups):
        if not others and (key := get_merge_key(first)):
            candidates[key, get_scope(first)].append(index)
    result = dict(enumerate(groups))
    for indices in candidates.values():
        slices = [groups[index][0] for index in indices]
        if _is_regular_stack(slices):
            result[indices[0]] = _merge_into_series(slices)
            for index in indices[1:]:
                del result[index]
    return list(result.values())


def _is_regular_stack(slices: Sequence[Instance]) -> bool:
    """Return whether the slices are distinct, collinear and mostly evenly spaced, as in a single scan."""
    if len(slices) < _MIN_MERGED_SLICES:
        return False
    centres_mm = np.array([instance.frames[0].centre_mm for instance in slices])
    centres_mm = centres_mm[np.argsort(centres_mm @ slices[0].frames[0].plane.normal)]
    displacements_mm = np.diff(centres_mm, axis=0)
    steps_mm = np.linalg.norm(displacements_mm, axis=1)
    median_step_mm = np.median(steps_mm)
    if steps_mm.min() < _STEP_TOLERANCE * median_step_mm or not 0 < median_step_mm <= _MAX_STEP_MM:
        return False
    direction = displacements_mm.sum(axis=0) / steps_mm.sum()
    is_collinear = (
        np.linalg.norm(displacements_mm - np.outer(steps_mm, direction), axis=1).max()
        < _COLLINEARITY_TOLERANCE_MM
    )
    is_even = np.abs(steps_mm / median_step_mm - 1) < _STEP_TOLERANCE
    return bool(is_collinear and is_even.mean() > 0.5)


def _merge_into_series(slices: Sequence[Instance]) -> list[Instance]:
    """Add a warning and clear the series UIDs, because none of them identifies the merged series."""
    warning = LabelWarning(
        "series_uid_per_slice",
        f"Each of the {len(slices)} slices has a series UID of its own. "
        "They line up as one scan, and were labelled as one series.",
    )
    first, *others = (replace(instance, series_uid=None) for instance in slices)
    return [replace(first, warnings=(*first.warnings, warning)), *others]
