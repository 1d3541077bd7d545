"""Stored corrections across relabelling, deletion and upgrades."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from bodyrange.archive import publishing
from bodyrange.archive.publishing import apply_stored_correction, get_estimate, save_correction
from bodyrange.archive.site_bank import add_prototype, list_prototypes, set_active_prototypes
from bodyrange.labels.correction import Correction
from bodyrange.labels.schema import Label, Range
from bodyrange.store import labels
from tests.fixtures.service import open_store

UNCERTAIN_LABEL = Label(series_uid="1.2", status="uncertain", z_mm=Range(bottom=-100, top=850))
CARINA_CORRECTION = Correction(landmarks={"carina": 400})


def test_save_label_incompatible_correction_is_unused_with_warning(any_store):
    with any_store.write_session() as session:
        publishing.save_label(session, labels.NewLabel(UNCERTAIN_LABEL, {}), "pull", any_store.settings)
        save_correction(session, labels.get_label_row(session, "1.2").id, CARINA_CORRECTION)
        assert publishing.save_label(
            session, labels.NewLabel(UNCERTAIN_LABEL, {}), "pull", any_store.settings
        ).corrected
        moved = UNCERTAIN_LABEL.model_copy(update={"z_mm": Range(bottom=2000, top=2300)})
        label = publishing.save_label(session, labels.NewLabel(moved, {}), "pull", any_store.settings)
    assert (label.corrected, label.status) == (False, "uncertain")
    assert "correction is unused" in label.warnings[0]


def test_delete_series_removes_correction_and_prototype(any_store):
    with any_store.write_session() as session:
        publishing.save_label(session, labels.NewLabel(UNCERTAIN_LABEL, {}), "pull", any_store.settings)
        save_correction(session, series_id := labels.get_label_row(session, "1.2").id, CARINA_CORRECTION)
        add_prototype(session, series_id)
        set_active_prototypes(session, list_prototypes(session))
        assert [entry.in_use for entry in list_prototypes(session)] == [True]
    any_store.deletion.delete_series("1.2", "ada")
    with any_store.write_session() as session:
        assert not publishing.save_label(
            session, labels.NewLabel(UNCERTAIN_LABEL, {}), "pull", any_store.settings
        ).corrected
        save_correction(session, labels.get_label_row(session, "1.2").id, CARINA_CORRECTION)
        assert list_prototypes(session) == ()


@pytest.mark.parametrize(
    ("landmarks", "direction"),
    [({"iliac_crest_top": 300, "liver_bottom": 245}, -1), ({"iliac_crest_top": 260, "liver_bottom": 259}, 1)],
    ids=["meant", "the old fault"],
)
def test_direction_swap_stored_by_release_0_1_is_preserved(tmp_path, landmarks, direction):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "0.1.0" / "data.zip", tmp_path / "data")
    with closing(sqlite3.connect(tmp_path / "data" / "bodyrange.sqlite")) as connection, connection:
        connection.execute("UPDATE corrections SET landmarks = ?", [json.dumps(landmarks)])
        connection.execute("UPDATE series SET label = json_set(label, '$.body_coordinates.bottom', 9)")
        [(series_id,)] = connection.execute("SELECT series_id FROM corrections")
    with open_store(tmp_path) as store, store.write_session() as session:
        label = apply_stored_correction(session, series_id, get_estimate(session, series_id))
    assert (label.corrected, label.direction) == (True, direction)
