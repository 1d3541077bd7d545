"""The site's prototypes, and the bank that workers label with.

Prototypes are corrected series that the site has chosen. The site bank is never stored: each process
adapts the base bank with the prototypes in use, so a deleted series remains in no bank. Throughout,
``base_path`` is the file of the base bank, or None for the shipped one.
"""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bodyrange.archive.publishing import get_correction
from bodyrange.errors import BodyrangeError
from bodyrange.labels.correction.validation import ORGAN_END_LANDMARKS
from bodyrange.labels.extent import get_vertebra_levels
from bodyrange.store.database import Database
from bodyrange.store.tables import CorrectionRow, SeriesDetail, SeriesLabel, SitePrototype
lazy from bodyrange.models.features.histogram_stack import HistogramStack
lazy from bodyrange.models.localization.bank import Bank
lazy from bodyrange.models.training.adaptation import (
    AccuracyMetrics,
    TrainingExample,
    adapt_bank,
    evaluate_adaptation,
)

log = logging.getLogger(__name__)

PROTOTYPE_NAME_PREFIX = "site-"


@dataclass(frozen=True)
class PrototypeEntry:
    """One site prototype. Two entries are equal if they produce the same training example."""

    series_id: int
    series_uid: str
    name: str
    labelled_at: float
    """Changes with every correction and relabelling."""
    landmarks: dict[str, float] = field(compare=False)
    in_use: bool = field(compare=False)


def list_prototypes(session: Session) -> tuple[PrototypeEntry, ...]:
    columns = (SeriesLabel.id, SeriesLabel.series_uid, SitePrototype.name, SeriesLabel.labelled_at)
    statement = select(*columns, CorrectionRow.landmarks, SitePrototype.in_use).select_from(SitePrototype)
    statement = statement.join(CorrectionRow).join(SeriesLabel).order_by(SitePrototype.series_id)
    return tuple(PrototypeEntry(*row) for row in session.execute(statement))


def find_prototype(session: Session, series_id: int) -> SitePrototype | None:
    return session.get(SitePrototype, series_id)


def add_prototype(session: Session, series_id: int) -> None:
    """Make a corrected series a prototype. It is unused until ``set_active_prototypes`` includes it."""
    if session.get(CorrectionRow, series_id) is None:
        raise BodyrangeError(
            "not_corrected", "Only a corrected series can be a prototype. Set its landmarks first."
        )
    if find_prototype(session, series_id) is None:
        session.add(SitePrototype(series_id=series_id, name=PROTOTYPE_NAME_PREFIX + secrets.token_hex(4)))


def remove_prototype(session: Session, series_id: int) -> None:
    if (row := find_prototype(session, series_id)) is None:
        raise BodyrangeError("prototype_not_found", "This series is not a prototype.")
    session.delete(row)


def set_active_prototypes(session: Session, entries: Iterable[PrototypeEntry]) -> None:
    """Use exactly ``entries`` for labelling. An empty collection selects the base bank."""
    names = [entry.name for entry in entries]
    session.execute(update(SitePrototype).values(in_use=SitePrototype.name.in_(names)))


# Dataclasses evaluate their annotations, but not the value of a type alias. This keeps the Numba import lazy.
type _Bank = Bank
type _Metrics = AccuracyMetrics


@dataclass(frozen=True)
class BankEvaluation:
    """Leave-one-out accuracy on the site's prototypes ``before`` and ``after`` adapting the base bank."""

    bank: _Bank
    prototype_count: int
    organ_end_count: int
    before: _Metrics
    after: _Metrics


def get_current_bank(database: Database, base_path: Path | None) -> Bank:
    """Return the bank for the next job. This costs one small query unless the prototypes have changed."""
    with database.read_session() as session:
        active_entries = tuple(entry for entry in list_prototypes(session) if entry.in_use)
    return (
        _build_site_bank(database, base_path, active_entries)
        if active_entries
        else _load_base_bank(base_path)
    )


def build_proposed_bank(
    database: Database, base_path: Path | None
) -> tuple[Bank, tuple[PrototypeEntry, ...]]:
    """Return the bank adapted with all site prototypes, in use or not, and those prototypes.

    Raises:
        BodyrangeError: ``no_prototypes`` if none is usable.
    """
    with database.read_session() as session:
        entries = list_prototypes(session)
    if (bank := _build_site_bank(database, base_path, entries)) is _load_base_bank(base_path):
        raise BodyrangeError(
            "no_prototypes", "The site has no usable prototype. Add a corrected series first."
        )
    return bank, entries


def evaluate_proposed_bank(database: Database, base_path: Path | None) -> BankEvaluation:
    """Measure the effect of switching to the bank from ``build_proposed_bank``."""
    bank, entries = build_proposed_bank(database, base_path)
    examples = _load_training_examples(database, base_path, entries)
    organ_end_count = sum(len(example.organ_ends) for example in examples)
    return BankEvaluation(
        bank, len(examples), organ_end_count, *evaluate_adaptation(_load_base_bank(base_path), examples)
    )


def load_training_example(
    session: Session, series_id: int, base_path: Path | None, name: str = "this series"
) -> TrainingExample:
    """Build a training example from the histograms and the corrected landmarks of a series.

    Args:
        session: An open database session.
        series_id: The ID of the series' label row.
        base_path: The base bank, whose vocabulary the histograms must use.
        name: The name of the example, also used in error messages.

    Raises:
        BodyrangeError: ``other_vocabulary`` or ``cannot_teach`` if the series is unusable.
    """
    statement = select(SeriesLabel.label, SeriesDetail.stack).join(SeriesDetail)
    row = session.execute(statement.where(SeriesLabel.id == series_id)).first()
    if row and row.stack and (label := row.label).corrected:
        stack = HistogramStack.from_bytes(row.stack)
        if stack.vocabulary != _load_base_bank(base_path).vocabulary.fingerprint:
            raise BodyrangeError(
                "other_vocabulary", f"Another bank's vocabulary was used to label {name}. Send it again."
            )
        if stack.has_patient().any():
            corrected_landmarks = get_correction(session, series_id).landmarks
            if levels := get_vertebra_levels(label) | label.landmarks | corrected_landmarks:
                organ_ends = tuple(end for end in ORGAN_END_LANDMARKS if end in corrected_landmarks)
                return TrainingExample(name, stack, levels, label.direction, organ_ends)
    raise BodyrangeError("cannot_teach", f"To be a prototype, {name} must be corrected and show a patient.")


@cache
def _load_base_bank(path: Path | None) -> Bank:
    """Load the bank at ``path``, or the shipped bank."""
    return Bank.load(path) if path else Bank.load_default()


@lru_cache(maxsize=2)
def _build_site_bank(database: Database, base_path: Path | None, entries: tuple[PrototypeEntry, ...]) -> Bank:
    return adapt_bank(_load_base_bank(base_path), _load_training_examples(database, base_path, entries))


def _load_training_examples(
    database: Database, base_path: Path | None, entries: tuple[PrototypeEntry, ...]
) -> list[TrainingExample]:
    """Load the example of each entry, skipping unusable ones so that one prototype cannot stop all labelling."""
    examples = []
    with database.read_session() as session:
        for entry in entries:
            try:
                examples.append(load_training_example(session, entry.series_id, base_path, entry.name))
            except BodyrangeError as error:
                log.warning("Excluding a prototype from the bank: %s", error)
    return examples
