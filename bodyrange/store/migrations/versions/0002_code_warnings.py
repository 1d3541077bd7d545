"""Keep each stored warning as a code, a text and a file's name, so that the name can expire."""

import json
import re

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_LEFT_OUT = " is damaged and was left out: "
_TOO_LARGE = re.compile(r"(?<=retrieval\. Unpacked, ).*(?= is too large for a request\.$)", re.DOTALL)
_CODES = {
    "The header swaps head and feet": "swapped",
    "The patient lies turned": "turned",
    "The patient is a child": "child",
    "Its correction is unused": "unused_correction",
    "Its instances are not kept": "not_kept",
    "Other data is known": "clash",
}
_LABELS = (
    ("series", "label", ["id"]),
    ("series_details", "estimate", ["id"]),
    ("job_labels", "label", ["job_id", "position"]),
    ("forwards", "frozen_label", ["series_uid"]),
)
"""Each table that holds labels, their column, and its key."""


def upgrade() -> None:
    connection = op.get_bind()
    for name, column, key in _LABELS:
        table = sa.table(name, *map(sa.column, [column, *key]))
        warned = table.c[column].contains('"warnings":["')
        for row in connection.execute(sa.select(*(table.c[each] for each in key)).where(warned)).all():
            where = [table.c[each] == value for each, value in zip(key, row, strict=True)]
            label = json.loads(connection.execute(sa.select(table.c[column]).where(*where)).scalar_one())
            label["warnings"] = [_notice(sentence) for sentence in label["warnings"]]
            connection.execute(table.update().where(*where).values({column: json.dumps(label)}))


def _notice(sentence: str) -> dict[str, str | None]:
    file, left_out, why = sentence.rpartition(_LEFT_OUT)
    if left_out:
        return {"code": "damaged_file", "text": "{file}" + left_out + why, "file": file}
    code = next((code for start, code in _CODES.items() if sentence.startswith(start)), "other")
    return {"code": code, "text": _TOO_LARGE.sub("a file", sentence), "file": None}
