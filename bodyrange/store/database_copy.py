"""Copies every table of the schema from one database to another, between SQLite and PostgreSQL."""

from typing import Any

from sqlalchemy import Connection, Table, TypeDecorator, column, delete, func, insert, select, table, text

from bodyrange.store import tables

_BATCH_ROW_COUNT = 200
"""Small, because a row can contain a preview and histograms."""


def list_tables() -> list[Table]:
    """Return the schema's tables, each after those that it refers to."""
    return tables.Table.metadata.sorted_tables


def count_rows(connection: Connection) -> dict[str, int]:
    return {
        item.name: connection.execute(select(func.count()).select_from(item)).scalar_one()
        for item in list_tables()
    }


def copy_tables(source: Connection, target: Connection) -> None:
    """Replace the rows of ``target`` by those of ``source``. Both must be at the latest revision.

    Each connection should be in a transaction. Values are copied as stored, so labels are not parsed.
    """
    for item in reversed(list_tables()):
        target.execute(delete(item))
    for item in list_tables():
        columns = (
            column(
                field.name, field.type.impl_instance if isinstance(field.type, TypeDecorator) else field.type
            )
            for field in item.columns
        )
        raw_table = table(item.name, *columns)
        rows = source.execute(select(raw_table), execution_options={"yield_per": _BATCH_ROW_COUNT})
        for batch in rows.mappings().partitions(_BATCH_ROW_COUNT):
            target.execute(insert(raw_table), [dict(row) for row in batch])
        if item.autoincrement_column is not None:
            _set_last_id(target, item, _get_last_id(source, item))


def _get_last_id(connection: Connection, item: Table) -> int:
    """Return the highest ID that ``item`` has ever had. Some IDs must never be reused."""
    if connection.dialect.name == "sqlite":
        query = "SELECT seq FROM sqlite_sequence WHERE name = :table"
    else:
        query = "SELECT pg_sequence_last_value(CAST(pg_get_serial_sequence(:table, :column) AS regclass))"
    last_id = connection.scalar(text(query), _get_id_names(item))
    max_id: Any = connection.scalar(select(func.max(item.autoincrement_column)))
    return max(last_id or 0, max_id or 0)


def _set_last_id(connection: Connection, item: Table, last_id: int) -> None:
    if not last_id:
        return
    if connection.dialect.name != "sqlite":
        statements = ["SELECT setval(pg_get_serial_sequence(:table, :column), :id)"]
    elif item.dialect_options["sqlite"]["autoincrement"]:
        statements = [
            "DELETE FROM sqlite_sequence WHERE name = :table",
            "INSERT INTO sqlite_sequence VALUES (:table, :id)",
        ]
    else:
        statements = []
    for statement in statements:
        connection.execute(text(statement), _get_id_names(item) | {"id": last_id})


def _get_id_names(item: Table) -> dict[str, object]:
    assert item.autoincrement_column is not None
    return {"table": item.name, "column": item.autoincrement_column.name}
