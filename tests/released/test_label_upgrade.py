"""Labels of release 0.1.0 get the new metadata, are searchable by the new parts, and can be relabelled."""

import shutil

import pytest
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.archive import search
from bodyrange.archive.publishing import upgrade_labels
from bodyrange.errors import BodyrangeError
from bodyrange.labels.filters import Filters
from bodyrange.store import instances, labels
from bodyrange.store.tables import StoredInstance
from tests.fixtures.service import open_store, to_environment
from tests.released.test_release_0_1 import FIXTURE_DIRECTORY, NO_EXPIRY, RECEIVED, UPLOADED


@pytest.fixture
def store(tmp_path):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "data.zip", tmp_path / "data")
    with open_store(tmp_path, **NO_EXPIRY) as opened:
        yield opened


def upgrade_all_labels(store):
    assert upgrade_labels(store, time_budget_s=1000)


def search_by_uid(store, **filters):
    return {
        label.series_uid: label for label in search.iter_matching_labels(store.database, Filters(**filters))
    }


def delete_instances(store, series_uid):
    with store.write_session() as session:
        instances.delete_instances(
            store.spool, session, [instances.Proof.FORCED], StoredInstance.series_uid == series_uid
        )


def run_relabel(store):
    env = to_environment({"data_dir": store.settings.data_dir, "min_free_bytes": 0, "workers": 1} | NO_EXPIRY)
    result = CliRunner().invoke(app, ["relabel"], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_metadata_comes_from_stored_instances_and_is_otherwise_null(store):
    delete_instances(store, UPLOADED)
    with pytest.raises(BodyrangeError, match="still being indexed"):
        search_by_uid(store)
    upgrade_all_labels(store)
    received, uploaded = search_by_uid(store)[RECEIVED], search_by_uid(store)[UPLOADED]
    assert (received.series.images, received.series.plane) == (12, "axial") and received.patient_id
    assert list(search_by_uid(store, patient_id=received.patient_id)) == [RECEIVED]
    assert (uploaded.patient_id, set(uploaded.series.model_dump().values())) == (None, {None})
    assert uploaded.labelled_at and received.over_ranging_mm["heart"].top > 100


@pytest.mark.parametrize(
    "filters", [{"part": "spleen"}, {"part": "T4..T8", "coverage": "complete"}, {"vertebra": "T6"}]
)
def test_the_new_parts_are_found_in_old_labels(store, filters):
    upgrade_all_labels(store)
    assert RECEIVED in search_by_uid(store, **filters)


def test_relabel_keeps_corrections_and_resumes(store):
    upgrade_all_labels(store)
    before = search_by_uid(store)
    assert run_relabel(store).startswith(f"{len(before)} of {len(before)} series: 2 relabelled")
    after = search_by_uid(store)
    for uid in (RECEIVED, UPLOADED):
        assert after[uid].bank != before[uid].bank and after[uid].corrected == before[uid].corrected
    assert any(label.corrected for label in after.values())
    with store.read_session() as session:
        assert labels.get_label_row(session, UPLOADED).source == "upload"
    assert " 0 relabelled" in run_relabel(store)


def test_relabel_keeps_a_label_whose_pixels_are_gone(store):
    delete_instances(store, UPLOADED)
    upgrade_all_labels(store)
    before = search_by_uid(store)[UPLOADED]
    assert "1 relabelled, 1 kept because their pixels are gone, 0 failed" in run_relabel(store)
    assert search_by_uid(store)[UPLOADED] == before
