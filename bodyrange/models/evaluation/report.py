"""Cross-validation results as Markdown tables and as plots."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
lazy from matplotlib.figure import Figure

from bodyrange.models.anatomy import LANDMARKS, ORGANS
from bodyrange.models.evaluation.cross_validation import (
    LARGE_ORGANS,
    SMALL_ORGANS,
    EvaluationResults,
    FullScanMetrics,
    OrganRange,
    SegmentResult,
)
from bodyrange.models.evaluation.cuts import MAX_ERROR_MM
from bodyrange.models.paper.protocol import MISSING_ESTIMATE_ERROR_MM, SEGMENT_SIZES_MM

_VERTEBRA_ACCURACY_HEADER = "Vertebrae within 10 mm"
_RELIABILITY_HEADERS = ("Located", "Of those, within `error_mm`")


def group_errors_by_size(segments: Sequence[SegmentResult]) -> dict[int, list[float]]:
    """Return the segments' errors by size. One that is not located counts as at least a missing estimate."""
    errors: dict[int, list[float]] = {size: [] for size in SEGMENT_SIZES_MM}
    for segment in segments:
        errors[segment.size_mm].append(
            segment.error_mm if segment.is_located else max(segment.error_mm, MISSING_ESTIMATE_ERROR_MM)
        )
    return {size: size_errors for size, size_errors in errors.items() if size_errors}


def compute_mean_error_mm(segments: Sequence[SegmentResult]) -> float:
    """Return the mean over the segment sizes of the mean error."""
    return float(np.mean([np.mean(errors) for errors in group_errors_by_size(segments).values()]))


def format_report(results: EvaluationResults) -> str:
    """Return all non-empty result tables as Markdown."""
    sections = {
        "Wrong `located` labels": _format_wrong_labels_table(results),
        "Cut organs that are reported as `complete`": _format_cut_organs_table(results),
        "Paper's error, mm": _format_methods_table(results),
        "Organs, mean absolute error in mm": _format_organs_table(results.full_scans),
        "Other landmarks, mean absolute error": _format_landmarks_table(results.full_scans),
        "Vertebrae and contrast": _format_spine_and_contrast_table(results.full_scans),
        "Simulated conditions": _format_conditions_table(results),
        "Terms, directions and other scans": format_markdown_table(
            ["Scans", "Count", "Right", "Uncertain", "Wrong"],
            [
                [category, len(outcomes), *map(outcomes.count, ("right", "uncertain", "wrong"))]
                for category, outcomes in sorted(results.outcomes.items())
            ],
        ),
    }
    return "\n".join(f"### {title}\n\n{table}" for title, table in sections.items() if table)


def format_markdown_table(header: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    """Return a Markdown table with floats to one decimal place, or an empty string if ``rows`` is empty."""
    cells = [[f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def plot_results(results: EvaluationResults, path: Path) -> None:
    """Save plots of the error by level, the error by segment size, and the calibration to ``path``."""
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    by_level, by_size, calibration = figure.subplots(1, 3)
    for method, segments in results.methods.items():
        short = np.array(
            [(segment.coordinate, segment.error_mm) for segment in segments if segment.size_mm < 100]
        ).reshape(-1, 2)
        tenths = np.floor(short[:, 0] * 10)
        levels = np.unique(tenths)
        by_level.plot(
            levels / 10 + 0.05, [short[tenths == level, 1].mean() for level in levels], "o-", label=method
        )
        errors = group_errors_by_size(segments)
        by_size.plot(
            [str(size) for size in errors], [np.mean(size_errors) for size_errors in errors.values()], "o-"
        )
    by_level.set(
        title="By level (44 and 86 mm pieces)", xlabel="Body coordinate", ylabel="Mean error, mm", ylim=0
    )
    by_size.set(title="By size", xlabel="Piece, mm", ylabel="Mean error, mm", ylim=0)
    by_level.legend()

    groups = {
        "as scanned": results.methods["default"],
        "simulated": [
            segment for condition_segments in results.conditions.values() for segment in condition_segments
        ],
    }
    for (name, segments), colour in zip(groups.items(), ("C0", "C4"), strict=True):
        if pairs := sorted(
            (segment.bound_mm, segment.error_mm) for segment in segments if segment.is_located
        ):
            bins = np.array_split(np.array(pairs), min(len(pairs), 6))
            calibration.plot(
                [b[:, 0].mean() for b in bins],
                [np.quantile(b[:, 1], 0.9) for b in bins],
                "o-",
                c=colour,
                label=name,
            )
    calibration.axline((0, 0), slope=1, color="grey", linestyle=":", label="ideal")
    calibration.set(
        title="Calibration of the default", xlabel="error_mm", ylabel="90th percentile of the error, mm"
    )
    calibration.legend()
    figure.savefig(path, dpi=90)


def _format_wrong_labels_table(results: EvaluationResults) -> str:
    outcomes = {name: [cut.outcome for cut in cuts] for name, cuts in results.cuts.items()}
    for name, segments in (
        ("The paper's pieces", results.methods.get("default", [])),
        ("Pieces in simulated conditions", [s for group in results.conditions.values() for s in group]),
    ):
        outcomes[name] = [
            "uncertain" if not s.is_located else "wrong" if s.error_mm > MAX_ERROR_MM else "right"
            for s in segments
        ]
    rows = []
    for name, group in outcomes.items():
        wrong_count, located_count = group.count("wrong"), len(group) - group.count("uncertain")
        rows.append(
            [name, len(group), located_count, wrong_count, _format_percentage(wrong_count, located_count)]
        )
    return format_markdown_table(
        ["Scans", "Count", "Located", "Wrong", "Of those located"], [row for row in rows if row[1]]
    )


def _format_cut_organs_table(results: EvaluationResults) -> str:
    organs = [cut.is_complete_by_cut_organ for cuts in results.cuts.values() for cut in cuts]
    claims = {name: [cut[name] for cut in organs if name in cut] for name in ORGANS}
    return format_markdown_table(
        ["Organ", "Cut", "`complete`"], [[name, len(c), sum(c)] for name, c in claims.items() if c]
    )


def _format_methods_table(results: EvaluationResults) -> str:
    methods = {method: segments for method, segments in results.methods.items() if segments}
    counts = group_errors_by_size(next(iter(methods.values()), []))
    return format_markdown_table(
        [
            "Method",
            *(f"{size} mm (n = {len(errors)})" for size, errors in counts.items()),
            "Mean",
            *_RELIABILITY_HEADERS,
        ],
        [
            [
                method,
                *map(np.mean, group_errors_by_size(segments).values()),
                f"**{compute_mean_error_mm(segments):.1f}**",
                *_format_reliability_cells(segments),
            ]
            for method, segments in methods.items()
        ],
    )


def _format_conditions_table(results: EvaluationResults) -> str:
    if not results.conditions:
        return ""
    metrics = {"As scanned": results.full_scans} | results.full_scans_by_condition
    return format_markdown_table(
        [
            "Condition",
            "Paper's error, mm",
            *_RELIABILITY_HEADERS,
            "Large organs' ends, mm",
            "Large organs whole",
            _VERTEBRA_ACCURACY_HEADER,
        ],
        [
            [
                name,
                compute_mean_error_mm(segments),
                *_format_reliability_cells(segments),
                _compute_mean_cell(metrics[name].get_bound_errors(LARGE_ORGANS)),
                _format_complete_percentage(_collect_ranges(metrics[name], LARGE_ORGANS)),
                _format_vertebra_accuracy(metrics[name].vertebrae),
            ]
            for name, segments in ({"As scanned": results.methods["default"]} | results.conditions).items()
        ],
    )


def _format_reliability_cells(segments: Sequence[SegmentResult]) -> list[str]:
    within = [segment.error_mm <= segment.bound_mm for segment in segments if segment.is_located]
    return [_format_percentage(len(within), len(segments)), _format_percentage(sum(within), len(within))]


def _format_organs_table(metrics: FullScanMetrics) -> str:
    groups = {"**Large organs**": LARGE_ORGANS} | {name: (name,) for name in LARGE_ORGANS}
    groups |= {"**Small organs**": SMALL_ORGANS} | {name: (name,) for name in SMALL_ORGANS}
    rows = []
    for title, names in groups.items():
        if ranges := _collect_ranges(metrics, names):
            bound_errors = [
                [e for name in names for e in metrics.landmarks[getattr(ORGANS[name], end)]]
                for end in ("bottom", "top")
            ]
            box_errors = [error for name in names for error in metrics.box_errors[name]]
            returned = sum(r.returned_mm for r in ranges) / sum(r.true_mm for r in ranges)
            errors = map(_compute_mean_cell, (*bound_errors, metrics.get_bound_errors(names), box_errors))
            rows.append(
                [title, len(ranges), *errors, _format_complete_percentage(ranges), f"{returned:.2f}×"]
            )
    return format_markdown_table(
        ["Organ", "Count", "Bottom", "Top", "Both ends", "Side walls", "Whole", "Returned over needed"], rows
    )


def _format_landmarks_table(metrics: FullScanMetrics) -> str:
    organ_bounds = {end for organ in ORGANS.values() for end in (organ.bottom, organ.top)}
    errors = {name: metrics.landmarks[name] for name in LANDMARKS if name not in organ_bounds}
    return format_markdown_table(
        ["Landmark", "Count", "mm"],
        [[name, len(e), _compute_mean_cell(e)] for name, e in errors.items() if e],
    )


def _format_spine_and_contrast_table(metrics: FullScanMetrics) -> str:
    certain_results = [is_correct for is_certain, is_correct in metrics.numberings if is_certain]
    presence_results = [
        predicted is not None and (predicted == "none") == (truth == "none")
        for truth, predicted in metrics.contrasts
    ]
    phases = [predicted == truth for truth, predicted in metrics.contrasts]
    rows = [
        ["Vertebrae: mean error in z, mm", len(metrics.vertebrae), _compute_mean_cell(metrics.vertebrae)],
        [_VERTEBRA_ACCURACY_HEADER, len(metrics.vertebrae), _format_vertebra_accuracy(metrics.vertebrae)],
        [
            "Scans whose numbering is `sure`",
            len(metrics.numberings),
            _format_percentage(len(certain_results), len(metrics.numberings)),
        ],
        [
            "Of those, numbered rightly",
            len(certain_results),
            _format_percentage(sum(certain_results), len(certain_results)),
        ],
        [
            "Contrast or none",
            len(presence_results),
            _format_percentage(sum(presence_results), len(presence_results)),
        ],
        ["The phase", len(phases), _format_percentage(sum(phases), len(phases))],
    ]
    return format_markdown_table(["Measure", "Count", "Result"], [row for row in rows if row[1]])


def _collect_ranges(metrics: FullScanMetrics, organs: Iterable[str]) -> list[OrganRange]:
    return [organ_range for name in organs for organ_range in metrics.ranges[name]]


def _format_complete_percentage(ranges: Sequence[OrganRange]) -> str:
    return _format_percentage(sum(organ_range.is_complete for organ_range in ranges), len(ranges))


def _format_vertebra_accuracy(errors_mm: Sequence[float]) -> str:
    return _format_percentage(sum(error_mm <= 10 for error_mm in errors_mm), len(errors_mm))


def _compute_mean_cell(errors_mm: Sequence[float]) -> float | str:
    return float(np.mean(errors_mm)) if errors_mm else "–"


def _format_percentage(count: float, total: float) -> str:
    return f"{100 * count / total:.1f} %" if total else "–"
