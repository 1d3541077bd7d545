"""The paper's figures 5, 7, 8 and 11, from the largest scan and the prototypes of other patients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.evaluation.paper_tables import (
    PaperPrototype,
    find_largest_scan,
    get_variant_name,
    sample_training_features,
)
from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.features.histogram_stack import HistogramStack, describe_volume
from bodyrange.models.features.patient import GRID_STEP, compute_patient_mask
from bodyrange.models.features.vocabulary import Vocabulary
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.paper.matching import compute_objective, compute_slice_distances, match_distances
from bodyrange.models.volume import sample_uniform_levels

_WORD_COUNT, _PATCHES_PER_WORD, _PATCH_PIXELS = 6, 8, 20
_SEGMENT_SLICES = 12
_CURVE_COUNT = 4
_WINDOW: dict[str, Any] = {"cmap": "gray", "vmin": -500, "vmax": 500}


def save_paper_figures(scans: Sequence[LabelledScan], output_directory: Path, seed: int) -> None:
    """Write words.png, stack.png, objective.png and match.png to ``output_directory``.

    Each title names the scans that the figure shows.
    """
    scan, upright_config = find_largest_scan(scans), FeatureConfig()
    others = [other for other in scans if other.trunk_z and other.patient != scan.patient]
    vocabularies = {
        feature_config: Vocabulary.fit(
            np.vstack(sample_training_features(others, feature_config, seed)),
            feature_config.words,
            seed,
            feature_config.component_count,
        )
        for feature_config in (upright_config, FeatureConfig(orientation="r2", words=150))
    }
    stacks = {
        feature_config: describe_volume(scan.volume, feature_config, vocabulary).select_patient_slices()
        for feature_config, vocabulary in vocabularies.items()
    }
    references = [
        PaperPrototype.from_stack(
            other,
            describe_volume(
                other.volume, upright_config, vocabularies[upright_config]
            ).select_patient_slices(),
            upright_config,
        )
        for other in others
    ]
    query = PaperPrototype.from_stack(scan, stacks[upright_config], upright_config)
    levels_mm = sample_uniform_levels(stacks[upright_config].z_mm)[0]
    distances = [compute_slice_distances(query.histograms, reference.histograms) for reference in references]
    segment = slice(len(levels_mm) // 2, len(levels_mm) // 2 + _SEGMENT_SLICES)

    predicted, matches = match_distances(
        [d[segment] for d in distances], [r.coordinates for r in references], warp=False
    )
    figures = {
        "words": _plot_words(scan, stacks, np.random.default_rng(seed)),
        "stack": _plot_stack(scan, query.histograms[:, : upright_config.words], levels_mm),
        "objective": _plot_objectives(
            query, segment, distances, references, [other.name for other in others]
        ),
        "match": _plot_match(scan, query.coordinates[segment], others[matches[0][0]], predicted),
    }
    for name, figure in figures.items():
        figure.savefig(output_directory / f"{name}.png", dpi=90)


def _create_figure(height: float, title: str) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, height), layout="constrained")
    figure.suptitle(title)
    return figure, list(figure.subplots(1, 2, sharey=True))


def _plot_words(
    scan: LabelledScan, stacks: dict[FeatureConfig, HistogramStack], rng: np.random.Generator
) -> Figure:
    figure, panels = _create_figure(3.9, f"Patches of {scan.name}, one visual word to a row")
    padded = np.pad(scan.volume.hu, [(0, 0), *[(_PATCH_PIXELS // 2, _PATCH_PIXELS // 2)] * 2], mode="edge")
    for panel, (feature_config, stack) in zip(panels, stacks.items(), strict=True):
        slices = np.searchsorted(scan.volume.z_mm, stack.z_mm)
        present = np.unique(stack.words[stack.words >= 0])
        mosaic = np.full((_WORD_COUNT, _PATCH_PIXELS + 1, _PATCHES_PER_WORD, _PATCH_PIXELS + 1), np.nan)
        for row, word in enumerate(rng.choice(present, _WORD_COUNT)):
            for column, (z, i, j) in enumerate(
                rng.choice(np.argwhere(stack.words == word), _PATCHES_PER_WORD)
            ):
                mosaic[row, :-1, column, :-1] = padded[slices[z], GRID_STEP * i :, GRID_STEP * j :][
                    :_PATCH_PIXELS, :_PATCH_PIXELS
                ]
        panel.imshow(mosaic.reshape(_WORD_COUNT * (_PATCH_PIXELS + 1), -1), **_WINDOW)
        panel.set_title(get_variant_name(feature_config))
        panel.set_axis_off()
    return figure


def _plot_stack(scan: LabelledScan, histograms: Floats, levels_mm: Doubles) -> Figure:
    figure, (section, stack) = _create_figure(5, f"{scan.name} and its histogram stack")
    _plot_section(section, scan, axis=1)
    mean_levels = levels_mm @ histograms / (histograms.sum(axis=0) + 1e-9)
    bottom, top = scan.compute_coordinates(levels_mm[[0, -1]])
    extent = (0, histograms.shape[1], bottom, top)
    image = np.sqrt(histograms[:, np.argsort(mean_levels)])
    stack.imshow(image, origin="lower", aspect="auto", extent=extent, vmax=np.percentile(image, 99.5))
    stack.set_xlabel("Visual words, sorted by their mean level")
    return figure


def _plot_objectives(
    query: PaperPrototype,
    segment: slice,
    distances: Sequence[Floats],
    references: Sequence[PaperPrototype],
    names: Sequence[str],
) -> Figure:
    figure, panels = _create_figure(3.9, "The objective function of the closest prototypes")
    coordinates = [reference.coordinates for reference in references]
    for panel, rows in zip(
        panels,
        (slice(max(0, segment.start - _SEGMENT_SLICES), segment.stop + _SEGMENT_SLICES), segment),
        strict=True,
    ):
        tables, truth = [table[rows] for table in distances], query.coordinates[rows]
        for index, _ in match_distances(tables, coordinates, warp=False)[1][:_CURVE_COUNT]:
            offsets, costs = compute_objective(tables[index], warp=False)
            line = np.polyfit(np.arange(len(coordinates[index])), coordinates[index], 1)
            panel.plot(np.polyval(line, offsets + (len(truth) - 1) / 2), costs, label=names[index])
        panel.axvline(truth.mean(), color="black", linestyle=":", label="truth")
        panel.set(title=f"{len(truth)} slices", xlabel="Body coordinate of the piece's middle")
        panel.legend(fontsize="small")
    panels[0].set_ylabel("Mean SAD")
    return figure


def _plot_match(scan: LabelledScan, truth: Doubles, prototype: LabelledScan, predicted: Doubles) -> Figure:
    figure, panels = _create_figure(5, "A piece and the prototype that it matched")
    for panel, panel_scan, coordinates in zip(panels, (prototype, scan), (predicted, truth), strict=True):
        _plot_section(panel, panel_scan, axis=2)
        for end in coordinates[[0, -1]]:
            panel.axhline(end, color="tab:orange")
        role = "the piece" if panel_scan is scan else "its match"
        panel.set_title(
            f"{panel_scan.name}: {role}, {coordinates[0]:.2f} to {coordinates[-1]:.2f}", fontsize="medium"
        )
    panels[0].set_ylim(*scan.compute_coordinates(scan.volume.z_mm[[0, -1]]))
    return figure


def _plot_section(panel: Axes, scan: LabelledScan, axis: int) -> None:
    """Plot the coronal (``axis`` 1) or sagittal (2) section through the patient's centre."""
    hu, z_mm = scan.volume.hu, scan.volume.z_mm
    centre = GRID_STEP * np.nonzero(compute_patient_mask(hu))[axis].mean()
    image = np.moveaxis(hu, axis, 0)[round(centre), sample_uniform_levels(z_mm)[1]]
    bounds = scan.compute_coordinates(z_mm[[0, -1]])
    panel.imshow(image, origin="lower", extent=(0, 1, bounds[0], bounds[1]), aspect="auto", **_WINDOW)
    panel.set(xticks=[], ylabel="Body coordinate", facecolor="black")
    panel.label_outer()
