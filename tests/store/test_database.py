from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text

from bodyrange.errors import BodyrangeError
from bodyrange.store import database
from bodyrange.store.database import Database, run_after_commit
from bodyrange.store.monitoring import get_counter_totals, increment_counters
from bodyrange.store.tables import CounterRow, DeliveryItem, Table
from tests import builders
from tests.fixtures.service import find_free_port, open_store, wait_until


def test_migrations_match_table_definitions(any_store):
    with any_store.read_session() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Table.metadata) == []


def test_database_from_newer_release_is_rejected(any_store):
    with any_store.write_session() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(BodyrangeError, match="9999, which needs a newer bodyrange"):
        database.open_store(any_store.settings).__enter__()


def test_database_and_spool_of_different_installations_are_rejected(store, tmp_path):
    (instance_file := store.spool.instances / "a.dcm").touch()
    with pytest.raises(BodyrangeError, match="belong to different installations"):
        open_store(tmp_path, database_url=f"sqlite:///{tmp_path}/empty.sqlite").__enter__()
    with pytest.raises(BodyrangeError, match=r"write (\w+) into (.+)\.$") as raised:
        open_store(tmp_path / "other", database_url=store.settings.effective_database_url).__enter__()
    *_, installation_id, _, id_file = str(raised.value).removesuffix(".").split()
    Path(id_file).write_text(installation_id + "\n")
    with open_store(tmp_path / "other", database_url=store.settings.effective_database_url):
        assert instance_file.exists()


def test_writers_on_separate_connections_are_serialized(any_store):
    with any_store.write_session() as session:
        session.add(CounterRow(kind="test", name="", count=0, seconds=0))

    def increment_repeatedly(_):
        database = Database(any_store.settings.effective_database_url)
        for _ in range(15):
            with database.write_session() as session:
                session.scalar(select(CounterRow)).count += 1
        database.engine.dispose()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_repeatedly, range(4)))
    with any_store.read_session() as session:
        assert session.scalar(select(CounterRow.count)) == 60


def test_rollback_discards_rows_and_commit_callbacks(any_store):
    calls = []
    with pytest.raises(KeyError), any_store.write_session() as session:
        session.add(CounterRow(kind="test", name="", count=0, seconds=0))
        session.flush()
        run_after_commit(session, lambda: calls.append(True))
        raise KeyError
    with any_store.read_session() as session:
        assert (session.scalar(select(CounterRow)), calls) == (None, [])


def test_database_error_omits_password(tmp_path):
    with pytest.raises(BodyrangeError, match="must begin with postgresql://"):
        open_store(tmp_path, database_url="mysql://127.0.0.1/x").__enter__()
    with pytest.raises(BodyrangeError, match="Cannot open the database") as raised:
        open_store(tmp_path, database_url=f"postgresql://me:hush@127.0.0.1:{find_free_port()}/x").__enter__()
    assert "hush" not in str(raised.value)


def test_postgresql_writer_blocks_only_same_series(make_postgresql_url, tmp_path):
    def write_counter(*series_uids):
        with store.write_session(*series_uids) as session:
            increment_counters(session, "test", {"written": 1})

    def count_blocked():
        with store.read_session() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with open_store(tmp_path, database_url=make_postgresql_url()) as store, ThreadPoolExecutor(3) as pool:
        with store.write_session("1.1") as session:
            increment_counters(session, "test", {"written": 1})
            pool.submit(write_counter, "1.2").result(60)
            futures = [pool.submit(write_counter, "1.3", "1.1")]
            wait_until(lambda: count_blocked() == 1, "the writer of the same series to wait")
            futures.append(pool.submit(write_counter))
            wait_until(lambda: count_blocked() == 2, "the writer of everything to wait")
        assert [future.result(60) for future in futures] == [None, None]
        with store.read_session() as session:
            assert get_counter_totals(session) == [("test", "written", 4, 4.0)]


def test_postgresql_instance_ids_exceed_32_bits(make_postgresql_url, make_series, tmp_path):
    forwarding = {
        "forward_to": f"dicom://PACS@127.0.0.1:{find_free_port()}",
        "database_url": make_postgresql_url(),
    }
    with open_store(tmp_path, **forwarding) as store, store.spool.create_receive_directory() as directory:
        with store.write_session() as session:
            for table in ("instances", "parcels"):
                session.execute(text(f"SELECT setval('{table}_id_seq', {2**31 - 1})"))
        store.ingestor.ingest_files(builders.write_datasets(make_series(every=99)[:1], directory), "modality")
        with store.read_session() as session:
            assert session.execute(select(DeliveryItem.id, DeliveryItem.instance_id)).all() == [
                (2**31, 2**31)
            ]
