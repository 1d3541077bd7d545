"""Backup while the service receives and deletes, and restore into either type of database."""

import copy
import itertools
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import pytest
import sqlalchemy
from sqlalchemy import JSON, Boolean, DateTime, Float, Integer, LargeBinary, inspect, select, text

from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store import backup
from bodyrange.store.database import Database
from bodyrange.store.database_copy import list_tables
from bodyrange.store.tables import StoredInstance
from tests import builders
from tests.api_client import open_api, store_by_stow
from tests.fixtures.service import open_store, wait_until

SAMPLE_VALUES = {
    JSON: {"key": ["é", None, 1.5]},
    Boolean: True,
    DateTime: datetime(2027, 1, 2, 3, 4, 5),
    Float: 0.1,
    Integer: 7,
    LargeBinary: b"\0\xff",
}


def make_settings(directory, database_url=None):
    return Settings(data_dir=directory / "data", database_url=database_url, min_free_bytes=0)


def read_rows(settings):
    """Read every table that the database has, whether or not the backup knows it."""
    with (
        closing(Database(settings.effective_database_url)) as database,
        database.engine.connect() as connection,
    ):
        names = inspect(connection).get_table_names()
        return {name: set(connection.execute(text(f'SELECT * FROM "{name}"'))) for name in names}


def fill_every_table(store):
    with store.write_session() as session:
        for table in list_tables():
            if table.name != "installation":
                types = {
                    column.name: getattr(column.type, "impl_instance", column.type) for column in table.c
                }
                row = {
                    name: next(
                        (value for base, value in SAMPLE_VALUES.items() if isinstance(type_, base)), "é"
                    )
                    for name, type_ in types.items()
                }
                raw_table = sqlalchemy.table(
                    table.name, *(sqlalchemy.column(*item) for item in types.items())
                )
                session.execute(raw_table.insert(), row)
        session.execute(text("UPDATE sqlite_sequence SET seq = 500 WHERE name = 'parcels'"))


@pytest.fixture
def backup_file(tmp_path, make_series):
    """A backup of the installation in ``tmp_path``, which has a token and one series."""
    with open_api(tmp_path) as client:
        store_by_stow(client, *map(builders.to_bytes, make_series(every=30))).raise_for_status()
    (tmp_path / "data/tokens").write_text("ann:read:a-secret-0123456789\n")
    backup.create_backup(make_settings(tmp_path), path := tmp_path / "backup.zip")
    return path


def test_every_table_survives_move_to_postgresql_and_back(tmp_path, make_postgresql_url):
    with open_store(tmp_path) as store:
        fill_every_table(store)
    first, third = make_settings(tmp_path), make_settings(tmp_path / "third")
    second = make_settings(tmp_path, make_postgresql_url())  # The same data directory.
    for source, target in ((first, second), (second, third)):
        backup.create_backup(source, tmp_path / "backup.zip")
        backup.restore_backup(target, tmp_path / "backup.zip")
    assert all((rows := read_rows(first)).values()) and read_rows(third) == rows
    with open_store(tmp_path / "third") as store, store.read_session() as session:
        assert session.scalar(text("SELECT seq FROM sqlite_sequence WHERE name = 'parcels'")) == 500


@pytest.mark.parametrize("is_source_postgresql", [False, True])
def test_backup_under_load_has_every_acknowledged_instance(
    tmp_path, make_postgresql_url, make_series, is_source_postgresql
):
    source_url, target_url = (make_postgresql_url(), None)[:: 1 if is_source_postgresql else -1]
    acknowledged, deleted_uids, stop = {}, [], threading.Event()
    template = make_series(every=60)[0]

    def send_instances(client, root, should_delete):
        dataset = copy.deepcopy(template)
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            uid = dataset.SeriesInstanceUID = dataset.SOPInstanceUID = f"{root}.{number}"
            store_by_stow(client, data := builders.to_bytes(dataset)).raise_for_status()
            if not should_delete:
                acknowledged[uid] = data
            elif number >= 3:
                client.delete(f"/v1/series/{root}.{number - 3}").raise_for_status()
                deleted_uids.append(uid)

    with open_api(tmp_path, database_url=source_url) as client, ThreadPoolExecutor() as pool:
        senders = [pool.submit(send_instances, client, f"2.25.{index}", index == 1) for index in (1, 2)]
        try:
            wait_until(lambda: (acknowledged and deleted_uids) or any(sender.done() for sender in senders))
            expected, deleted_count = dict(acknowledged), len(deleted_uids)
            manifest = backup.create_backup(make_settings(tmp_path, source_url), tmp_path / "backup.zip")
        finally:
            stop.set()
        for sender in senders:
            sender.result()
    assert len(acknowledged) > len(expected) and len(deleted_uids) > deleted_count
    assert manifest.missing_file_count == 0

    backup.restore_backup(make_settings(tmp_path / "new", target_url), tmp_path / "backup.zip")
    with open_api(tmp_path / "new", database_url=target_url) as client:
        with client.store.read_session() as session:
            rows = session.scalars(select(StoredInstance)).all()
        restored = {row.sop_uid: (client.store.spool.root / row.file).read_bytes() for row in rows}
        assert expected.items() <= restored.items()
        assert store_by_stow(client, builders.to_bytes(template)).status_code == 200  # IDs continue.


def test_restore_over_own_installation_needs_replace_and_removes_no_file(tmp_path, backup_file, make_series):
    settings = make_settings(tmp_path)
    with open_api(tmp_path, tokens="") as client:
        with pytest.raises(BodyrangeError, match="is using"):
            backup.restore_backup(settings, backup_file, should_replace=True)
        (tmp_path / "data/tokens").write_text("bob:write:b-secret-0123456789\n")
        files = map(builders.to_bytes, make_series(every=30))
        store_by_stow(
            client, *files, headers={"Authorization": "Bearer b-secret-0123456789"}
        ).raise_for_status()
    paths = set(tmp_path.glob("data/spool-v1/instances/*"))
    (tmp_path / "data/bodyrange.sqlite").write_bytes(b"damaged" * 1000)
    with pytest.raises(BodyrangeError, match="--replace"):
        backup.restore_backup(settings, backup_file)
    manifest = backup.restore_backup(settings, backup_file, should_replace=True)
    assert len(read_rows(settings)["instances"]) == manifest.row_counts["instances"] < len(paths)
    assert set(tmp_path.glob("data/spool-v1/instances/*")) == paths
    assert "ann" not in (tmp_path / "data/tokens").read_text()


def test_restore_refuses_another_installation(tmp_path, backup_file):
    with open_store(tmp_path / "other"):
        pass
    with pytest.raises(BodyrangeError, match="another installation"):
        backup.restore_backup(make_settings(tmp_path / "other"), backup_file, should_replace=True)


def test_damaged_backup_is_rejected_before_anything_is_restored(tmp_path, backup_file):
    data = backup_file.read_bytes()
    assert backup.check_backup(backup_file).file_count > 1
    with zipfile.ZipFile(backup_file) as source, zipfile.ZipFile(tmp_path / "partial.zip", "w") as partial:
        for name in source.namelist():
            if not name.endswith(".dcm"):
                partial.writestr(name, source.read(name))
        offsets = [member.header_offset + 150 for member in source.infolist()[1:4:2]]
    flipped = [data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :] for offset in offsets]
    for damaged in (*flipped, data[:-100], b"", (tmp_path / "partial.zip").read_bytes()):
        backup_file.write_bytes(damaged)
        for action in (
            backup.check_backup,
            lambda path: backup.restore_backup(make_settings(tmp_path / "new"), path),
        ):
            with pytest.raises(BodyrangeError, match="damaged"):
                action(backup_file)
        assert {path.name for path in tmp_path.glob("new/data/**/*")} <= {"spool-v1", "lock"}


def test_backup_overwrites_no_other_file_and_creates_no_installation(tmp_path, backup_file):
    with pytest.raises(BodyrangeError, match="not overwritten"):
        backup.create_backup(make_settings(tmp_path), tmp_path / "data/bodyrange.sqlite")
    with pytest.raises(BodyrangeError, match="not the data directory"):
        backup.create_backup(make_settings(tmp_path / "typo"), backup_file)
    assert backup_file.stat().st_mode & 0o077 == 0
