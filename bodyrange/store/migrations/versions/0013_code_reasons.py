"""Store the reason of an unsupported label as a code and a text, so that no code depends on its wording."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_CODES_BY_SUBSTRING = {
    "localizer": "localizer",
    "dose screen": "screen_capture",
    "structured report": "document",
    "key object": "document",
    "presentation state": "document",
    "encapsulated document": "document",
    "Hounsfield units": "not_hounsfield",
    ", not CT": "not_ct",
    "of no stated modality": "not_ct",
    "CT object without an image": "no_image",
    "scan of an animal": "animal",
    "image without a": "no_geometry",
    "transfer syntax that bodyrange cannot decode": "undecodable",
    "too few to form a volume": "too_few_reformats",
}
"""Substrings of the reasons that releases 0.1.0 and 0.2.0 stored. The first match wins."""
_LABEL_COLUMNS = (
    ("series", "label", ["id"]),
    ("series_details", "estimate", ["id"]),
    ("job_labels", "label", ["job_id", "position"]),
    ("deliveries", "frozen_label", ["id"]),
)
"""The table, column and primary key of each copy of a label."""


def upgrade() -> None:
    connection = op.get_bind()
    for table_name, column_name, key_names in _LABEL_COLUMNS:
        table = sa.table(table_name, *map(sa.column, [column_name, *key_names]))
        column, key_columns = table.c[column_name], [table.c[name] for name in key_names]
        for key in connection.execute(sa.select(*key_columns).where(column.contains('"unsupported"'))).all():
            conditions = [key_column == value for key_column, value in zip(key_columns, key, strict=True)]
            label = json.loads(connection.execute(sa.select(column).where(*conditions)).scalar_one())
            if label["status"] == "unsupported" and (code := _derive_code(label.get("reason") or "")):
                label["reason"] = {"code": code, "text": label["reason"]}
                connection.execute(table.update().where(*conditions).values({column_name: json.dumps(label)}))


def _derive_code(reason: str) -> str | None:
    return next((code for substring, code in _CODES_BY_SUBSTRING.items() if substring in reason), None)
