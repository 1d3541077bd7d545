"""Revision 0013 derives reason codes from the texts that releases 0.1.0 and 0.2.0 stored."""

from importlib import import_module

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from bodyrange.io.reasons import ReasonCode
from bodyrange.labels.schema import Label

RELEASED_REASONS = {
    "The series is a localizer, not a CT slice.": ReasonCode.LOCALIZER,
    "The series is a dose screen or screen capture, not a CT slice.": ReasonCode.SCREEN_CAPTURE,
    "The series is a structured report (SR), not CT.": ReasonCode.DOCUMENT,
    "The series is a key object selection (KO), not CT.": ReasonCode.DOCUMENT,
    "The series is a presentation state (PR), not CT.": ReasonCode.DOCUMENT,
    "The series is an encapsulated document, not CT.": ReasonCode.DOCUMENT,
    "The series is an MR image, not CT.": ReasonCode.NOT_CT,
    "The series is of no stated modality.": ReasonCode.NOT_CT,
    "The series is a CT object without an image.": ReasonCode.NO_IMAGE,
    "The series is an 8-bit image, not Hounsfield units.": ReasonCode.NOT_HOUNSFIELD,
    "The series is not CT in Hounsfield units: its values start at 0, above fat and air.": (
        ReasonCode.NOT_HOUNSFIELD
    ),
    "The series is a scan of an animal (AnatomicalOrientationType QUADRUPED).": ReasonCode.ANIMAL,
    "The series is an image without a position (ImagePositionPatient).": ReasonCode.NO_GEOMETRY,
    "The series is in a transfer syntax that bodyrange cannot decode.": ReasonCode.UNDECODABLE,
    "The series holds coronal or sagittal images that are too few to form a volume.": (
        ReasonCode.TOO_FEW_REFORMATS
    ),
    "An unrecognized text.": None,
}
LABEL_COLUMNS = {
    "series": "label",
    "series_details": "estimate",
    "job_labels": "label",
    "deliveries": "frozen_label",
}


@pytest.mark.parametrize("table_name", LABEL_COLUMNS)
def test_upgrade_adds_reason_codes_and_keeps_public_json(table_name):
    labels = [Label(status="unsupported", reason=reason) for reason in RELEASED_REASONS]
    labels.append(Label(status="uncertain", reason="It may be a localizer.", source="unsupported"))
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as connection:
        for name, column in LABEL_COLUMNS.items():
            connection.execute(sa.text(f"CREATE TABLE {name} (id, job_id, position, {column} TEXT)"))
        connection.execute(
            sa.text(f"INSERT INTO {table_name} VALUES (:index, 'job', :index, :label)"),
            [{"index": index, "label": label.model_dump_json()} for index, label in enumerate(labels)],
        )
        with Operations.context(MigrationContext.configure(connection)):
            import_module("bodyrange.store.migrations.versions.0013_code_reasons").upgrade()
        rows = connection.scalars(
            sa.text(f"SELECT {LABEL_COLUMNS[table_name]} FROM {table_name} ORDER BY id")
        )
        upgraded = [Label.model_validate_json(row) for row in rows]
    assert [label.reason_code for label in upgraded] == [*RELEASED_REASONS.values(), None]
    assert [label.model_dump_json() for label in upgraded] == [label.model_dump_json() for label in labels]
