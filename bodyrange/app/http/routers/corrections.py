"""Endpoints for label corrections, the site's prototypes, and switching between banks."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from bodyrange.app.http.dependencies import (
    AdminPrincipalDep,
    CorrectPrincipalDep,
    DatabaseDep,
    LabelsPrincipalDep,
    SeriesUid,
    SettingsDep,
)
from bodyrange.archive import publishing
from bodyrange.errors import BodyrangeError
from bodyrange.labels.correction import Correction, apply_correction, list_plausibility_warnings
from bodyrange.labels.schema import Label
from bodyrange.store import labels
from bodyrange.store.monitoring import record_audit_entry
lazy from bodyrange.archive import site_bank  # It loads Numba.

router = APIRouter(prefix="/v1", tags=["Teaching"])

_CORRECTION_PATH = "/series/{uid}/correction"
IfMatchHeader = Annotated[
    str | None,
    Header(alias="If-Match", description="The `ETag` from GET. If it is out of date, the response is 409."),
]


class AsPrototype(BaseModel, from_attributes=True):
    name: str
    in_use: bool = Field(description="Whether the active bank includes it.")


class CurrentCorrection(Correction, frozen=True):
    prototype: AsPrototype | None = Field(None, description="Present if the series is a prototype.")


class Outcome(BaseModel):
    label: Label
    questions: list[str] = Field(description="Plausibility warnings, for a user to confirm.")


class Prototype(BaseModel, from_attributes=True):
    landmarks: dict[str, float] = Field(description="The corrected landmarks: z in mm, by name.")
    series_uid: str
    name: str = Field(description="Its name in a label's `matches`.")
    in_use: bool


class Prototypes(BaseModel):
    prototypes: list[Prototype]


class BankInUse(BaseModel):
    id: str = Field(description="The value of `bank` in new labels.")
    prototypes: int
    site_prototypes: int = Field(
        description="The number of prototypes that the site added. 0 for the shipped bank."
    )


class Trial(BaseModel):
    id: str = Field(description="The id of the bank that a switch would activate.")
    prototypes: int = Field(description="The number of site prototypes evaluated.")
    before_mm: float | None = Field(
        description="The shipped bank's mean error on the prototypes that it locates. Null if it locates none."
    )
    after_mm: float | None = Field(description="The site bank's mean error, by leave-one-out validation.")
    located_before: int = Field(description="The number of prototypes that the shipped bank locates.")
    located_after: int
    organ_ends: int = Field(description="The number of corrected organ bounds in the prototypes.")
    organ_ends_before_mm: float | None = Field(
        description="The mean error of those bounds in the located prototypes, before atlas refinement."
    )
    organ_ends_after_mm: float | None


class Switch(BaseModel):
    use: Literal["site", "shipped"]
    id: str | None = Field(
        None, description="A trial's `id`. If the site's bank has changed since, the response is 409."
    )


@router.get(_CORRECTION_PATH, response_model_exclude_unset=True)
def get_correction(
    response: Response, database: DatabaseDep, _: LabelsPrincipalDep, uid: SeriesUid
) -> CurrentCorrection:
    """Get the correction, which has no landmarks if the label is uncorrected. `ETag` is its version."""
    with database.read_session() as session:
        series_id = labels.get_label_row(session, uid).id
        correction = publishing.get_correction(session, series_id)
        fields: dict[str, Any] = {"landmarks": {}} | correction.model_dump(exclude_defaults=True)
        if prototype := site_bank.find_prototype(session, series_id):
            fields["prototype"] = AsPrototype.model_validate(prototype)
    response.headers["ETag"] = _format_etag(correction)
    response.headers["Cache-Control"] = "no-store"
    return CurrentCorrection(**fields)


@router.post(_CORRECTION_PATH + "/trial")
def try_correction(
    database: DatabaseDep, _: CorrectPrincipalDep, uid: SeriesUid, correction: Correction
) -> Outcome:
    """Preview the label that a correction would produce, and its plausibility warnings. Saves nothing."""
    with database.read_session() as session:
        estimate = publishing.get_estimate(session, labels.get_label_row(session, uid).id)
    label = apply_correction(estimate, correction)
    return Outcome(label=label, questions=list_plausibility_warnings(estimate, correction))


@router.put(_CORRECTION_PATH)
def correct_label(
    response: Response,
    database: DatabaseDep,
    settings: SettingsDep,
    principal: CorrectPrincipalDep,
    uid: SeriesUid,
    correction: Correction,
    version: IfMatchHeader = None,
) -> Label:
    """Set landmarks, replacing any earlier correction. Search, tags and retrieval use the new label."""
    with database.write_session() as session:
        row = labels.get_label_row(session, uid)
        previous_label = row.label
        previous_correction = _check_correction_version(session, row.id, version)
        publishing.save_correction(session, row.id, correction)
        label = publishing.publish_label(session, row, settings)
        changes = publishing.describe_correction_change(
            previous_label, label, correction, previous_correction
        )
        record_audit_entry(session, principal, "correct", uid, changes)
    response.headers["ETag"] = _format_etag(correction)
    return label


@router.delete(_CORRECTION_PATH)
def undo_correction(
    database: DatabaseDep,
    settings: SettingsDep,
    principal: CorrectPrincipalDep,
    uid: SeriesUid,
    version: IfMatchHeader = None,
) -> Label:
    """Revert to the estimate. If the series is a prototype, it is removed, also from the active bank."""
    with database.write_session() as session:
        row = labels.get_label_row(session, uid)
        previous_label = row.label
        previous_correction = _check_correction_version(session, row.id, version)
        if site_bank.find_prototype(session, row.id):
            record_audit_entry(session, principal, "bank", uid, "prototype removed")
        publishing.delete_correction(session, row.id)
        label = publishing.publish_label(session, row, settings)
        changes = publishing.describe_correction_change(previous_label, label, previous_correction)
        record_audit_entry(session, principal, "correct", uid, f"undone: {changes}" if changes else "undone")
    return label


def _format_etag(correction: Correction) -> str:
    return f'"{correction.compute_fingerprint()}"'


def _check_correction_version(session: Session, series_id: int, version: str | None) -> Correction:
    """Return the stored correction, or raise ``conflict`` if the ETag ``version`` does not match it.

    A weak ETag matches too: a proxy that compresses responses weakens their ETags.
    """
    stored = publishing.get_correction(session, series_id)
    if version and version != "*" and stored.compute_fingerprint() not in version:
        raise BodyrangeError(
            "conflict", "The correction has changed since it was read: If-Match is out of date."
        )
    return stored


@router.get("/prototypes")
def list_prototypes(database: DatabaseDep, _: LabelsPrincipalDep) -> Prototypes:
    """List the series that this site has added as prototypes."""
    with database.read_session() as session:
        return Prototypes(
            prototypes=[Prototype.model_validate(entry) for entry in site_bank.list_prototypes(session)]
        )


@router.put("/prototypes/{uid}", status_code=204)
def add_prototype(
    database: DatabaseDep, settings: SettingsDep, principal: AdminPrincipalDep, uid: SeriesUid
) -> None:
    """Add a corrected series. It is used from the next switch to the site's bank."""
    with database.write_session() as session:
        series_id = labels.get_label_row(session, uid).id
        site_bank.add_prototype(session, series_id)
        # Raises if the series yields no training example.
        site_bank.load_training_example(session, series_id, settings.bank)
        record_audit_entry(session, principal, "bank", uid, "prototype added")


@router.delete("/prototypes/{uid}", status_code=204)
def remove_prototype(database: DatabaseDep, principal: AdminPrincipalDep, uid: SeriesUid) -> None:
    """Remove a prototype, also from the active bank. The series keeps its correction."""
    with database.write_session() as session:
        site_bank.remove_prototype(session, labels.get_label_row(session, uid).id)
        record_audit_entry(session, principal, "bank", uid, "prototype removed")


@router.get("/bank")
def get_bank(database: DatabaseDep, settings: SettingsDep, _: LabelsPrincipalDep) -> BankInUse:
    """Get the active bank, which labels the next series."""
    bank = site_bank.get_current_bank(database, settings.bank)
    site_prototype_count = sum(
        prototype.name.startswith(site_bank.PROTOTYPE_NAME_PREFIX) for prototype in bank.prototypes
    )
    return BankInUse(id=bank.id, prototypes=len(bank.prototypes), site_prototypes=site_prototype_count)


@router.post("/bank/trial")
def try_site_bank(database: DatabaseDep, settings: SettingsDep, _: AdminPrincipalDep) -> Trial:
    """Measure the error before and after a switch to the site's bank. Saves nothing."""
    trial = site_bank.evaluate_proposed_bank(database, settings.bank)
    return Trial(
        id=trial.bank.id,
        prototypes=trial.prototype_count,
        before_mm=trial.before.error_mm,
        after_mm=trial.after.error_mm,
        located_before=trial.before.located_count,
        located_after=trial.after.located_count,
        organ_ends=trial.organ_end_count,
        organ_ends_before_mm=trial.before.organ_ends_mm,
        organ_ends_after_mm=trial.after.organ_ends_mm,
    )


@router.put("/bank")
def switch_bank(
    database: DatabaseDep, settings: SettingsDep, principal: AdminPrincipalDep, switch: Switch
) -> BankInUse:
    """Switch the active bank. Workers load it with their next job. Existing labels are unchanged."""
    bank, selected_prototypes = (
        site_bank.build_proposed_bank(database, settings.bank) if switch.use == "site" else (None, ())
    )
    if bank and switch.id not in (None, bank.id):
        raise BodyrangeError(
            "conflict", "The prototypes have changed since the trial with this id. Run the trial again."
        )
    with database.write_session() as session:
        site_bank.set_active_prototypes(session, selected_prototypes)
        record_audit_entry(session, principal, "bank", None, f"switched to {bank.id if bank else 'shipped'}")
    return get_bank(database, settings, principal)
