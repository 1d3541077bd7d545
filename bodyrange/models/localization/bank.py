"""The prototype bank: all trained parameters, stored in one file of plain arrays."""

import hashlib
import json
from dataclasses import asdict, astuple, dataclass, field, fields
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bodyrange.models.anatomy import LANDMARKS, LANDMARKS_V1, Landmark, LandmarkTable
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.atlas.pipeline import Atlas
from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.features.histogram_stack import HistogramStack
from bodyrange.models.features.vocabulary import Vocabulary
from bodyrange.models.localization.confidence import Calibration
from bodyrange.models.localization.matching import Matcher
from bodyrange.models.localization.readout import (
    ARM_OUTPUT,
    Readout,
    SiteRegression,
    SlicePredictions,
    compute_slice_inputs,
)
from bodyrange.models.numerics.serialization import (
    pack_arrays,
    quantize_fractions,
    restore_fractions,
    unpack_arrays,
)
from bodyrange.models.volume import sample_uniform_levels

DEFAULT_BANK_PATH = Path(__file__).parents[1] / "trained" / "bank.npz"
_FORMAT_VERSION = 2
_READOUT_FIELDS = tuple(weights.name for weights in fields(Readout))
_PER_SLICE_FIELDS = ("coordinates", "histogram_roots", "vote_roots")
"""The fields of ``Prototype`` that have one row per slice. They name arrays in the bank file."""


@dataclass(frozen=True)
class Prototype:
    """A scan with known body coordinates, one row for every ``STEP_MM``."""

    name: str
    coordinates: Doubles
    histogram_roots: NDArray[np.uint8]
    """The paper's slice descriptors, quantized by ``quantize_fractions``."""
    vote_roots: NDArray[np.uint8]
    """The slices' votes, quantized likewise."""

    @classmethod
    def from_slices(
        cls,
        name: str,
        z_mm: Doubles,
        coordinates: Doubles,
        histograms: Floats,
        votes: Floats,
    ) -> Prototype:
        """Build a prototype from slices at any spacing, by resampling them to ``STEP_MM``.

        ``coordinates``, ``histograms`` and ``votes`` have one row for each of ``z_mm``.
        """
        levels_mm, rows = sample_uniform_levels(z_mm)
        roots = (quantize_fractions(fractions[rows]) for fractions in (histograms, votes))
        return cls(name, np.interp(levels_mm, z_mm, coordinates), *roots)

    @cached_property
    def histograms(self) -> Floats:
        return restore_fractions(self.histogram_roots)

    @cached_property
    def votes(self) -> Floats:
        return restore_fractions(self.vote_roots)


@dataclass(frozen=True)
class Bank:
    """A trained model: features, read-out networks, prototypes, calibration and optional atlas."""

    feature_config: FeatureConfig
    vocabulary: Vocabulary
    readout: Readout
    prototypes: tuple[Prototype, ...]
    calibration: Calibration
    site_regression: SiteRegression | None = None
    """The adaptation to a site's own prototypes, if any."""
    landmarks: LandmarkTable = field(default_factory=lambda: LANDMARKS)
    """The landmark table that it was trained with, in the order of the read-out's outputs."""
    atlas: Atlas | None = None
    """None if it was trained without masks."""

    def predict_slices(self, stack: HistogramStack) -> SlicePredictions:
        """Return the predictions for each slice of ``stack``, blended with the site's regression if any."""
        predictions = self.readout.predict(stack.z_mm, compute_slice_inputs(stack, self.feature_config.words))
        return (
            self.site_regression.blend(predictions, stack.compute_histograms(self.feature_config))
            if self.site_regression
            else predictions
        )

    @property
    def has_own_coordinates(self) -> bool:
        """Whether a site has trained or adapted the bank, so that no shipped model may move its mapping."""
        return self.atlas is None or self.site_regression is not None

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher([p.votes for p in self.prototypes], [p.coordinates for p in self.prototypes])

    @cached_property
    def id(self) -> str:
        """A digest of the parameters that determine the bank's results."""
        digest = hashlib.sha256(json.dumps([asdict(self.feature_config), asdict(self.calibration)]).encode())
        parameters = [self.vocabulary.centres, self.readout.third[..., :ARM_OUTPUT]]  # As in format 1.
        parameters += [self.atlas.organs["slices_out"], self.atlas.spine["slices_out"]] if self.atlas else []
        for array in (*parameters, *(p.coordinates for p in self.prototypes)):
            digest.update(np.asarray(array).tobytes())
        digest.update(repr([prototype.name for prototype in self.prototypes]).encode())
        return digest.hexdigest()[:8]

    def to_bytes(self) -> bytes:
        """Serialize the bank in the current format."""
        metadata = {
            "recipe": asdict(self.feature_config),
            "calibration": asdict(self.calibration),
            "landmarks": {name: astuple(landmark) for name, landmark in self.landmarks.items()},
            "prototypes": [[prototype.name, len(prototype.coordinates)] for prototype in self.prototypes],
        }
        arrays = {"about": json.dumps(metadata)} | {
            name: getattr(self.vocabulary, name) for name in ("axes", "centres")
        }
        arrays |= {name: getattr(self.readout, name).astype(np.float16) for name in _READOUT_FIELDS}
        arrays |= {
            name: np.concatenate([getattr(p, name) for p in self.prototypes]) for name in _PER_SLICE_FIELDS
        }
        arrays |= self.atlas.to_arrays() if self.atlas else {}
        return pack_arrays(
            "bank",
            _FORMAT_VERSION,
            arrays | ({"site": self.site_regression.weights} if self.site_regression else {}),
        )

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "This") -> Bank:
        """Deserialize a bank of any supported format. ``source`` names it in error messages."""
        arrays = unpack_arrays("bank", _FORMAT_VERSION, data, source)
        metadata = json.loads(str(arrays["about"]))
        names, lengths = zip(*metadata["prototypes"], strict=True)
        rows = (np.split(arrays[name], np.cumsum(lengths)[:-1]) for name in _PER_SLICE_FIELDS)
        readout = Readout(*(arrays[name].astype(np.float32) for name in _READOUT_FIELDS))
        table = {name: Landmark(*row) for name, row in metadata.get("landmarks", {}).items()}
        return cls(
            FeatureConfig(**metadata["recipe"]),
            Vocabulary(arrays["axes"], arrays["centres"]),
            readout if table else readout.with_constant_arm_output(),
            tuple(map(Prototype, names, *rows, strict=True)),
            Calibration(**metadata["calibration"]),
            SiteRegression(arrays["site"]) if "site" in arrays else None,
            table or LANDMARKS_V1,
            Atlas.from_arrays(arrays),
        )

    def save(self, path: Path) -> None:
        path.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: Path) -> Bank:
        return cls.from_bytes(path.read_bytes(), str(path))

    @staticmethod
    @cache
    def load_default() -> Bank:
        """Return the bank that ships with the package. It is loaded once per process."""
        return Bank.load(DEFAULT_BANK_PATH)
