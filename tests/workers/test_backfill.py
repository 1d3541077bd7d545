from datetime import date

import pytest
from pydicom import uid
from sqlalchemy import select
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.archive import search
from bodyrange.errors import BodyrangeError
from bodyrange.pacs import PacsClient
from bodyrange.store.tables import Job, Priority, SeriesLabel
from bodyrange.workers import backfill
from bodyrange.workers.backfill import Backfill, BackfillOptions
from tests import builders
from tests.fixtures.service import open_store

DATES = ["20240301", "20240229", "20240229", "20240229", "19990101", "", "21500101"]


@pytest.fixture(scope="module")
def series_uids(orthanc, make_series):
    """The UID of the CT series for each of ``DATES``. The PACS also contains an MR series."""
    series = [make_series(every=15, StudyDate=day) for day in DATES]
    for datasets in [*series, make_series(every=100, Modality="MR", SOPClassUID=uid.MRImageStorage)]:
        orthanc.store_files(map(builders.to_bytes, datasets))
    return [datasets[0].SeriesInstanceUID for datasets in series]


@pytest.fixture
def store(orthanc, series_uids, tmp_path):
    with open_store(tmp_path, pacs_url=orthanc.dicomweb_url, workers=1, retry_s=0.05) as opened:
        yield opened


def run_backfill(store, on_progress=lambda *_: None, **options):
    with PacsClient(store.settings) as pacs:
        return Backfill(pacs, BackfillOptions(**options), on_progress, store).run().series


def get_labelled_uids(store):
    with store.read_session() as session:
        return set(session.scalars(select(SeriesLabel.series_uid)))


def test_backfill_command_labels_each_ct_series_once(store, orthanc, series_uids):
    command = ["backfill", "--page-size", "2", "--data-dir", str(store.settings.data_dir)]
    env = {"BODYRANGE_PACS_URL": orthanc.dicomweb_url, "BODYRANGE_MIN_FREE_BYTES": "0"}
    result = CliRunner().invoke(app, command, env=env, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (0, "7 series labelled, 0 known already, 0 failed.\n")
    assert "2024-0" in result.stderr and get_labelled_uids(store) == set(series_uids)
    assert run_backfill(store) == {"known": 7}
    with store.read_session() as session:
        assert session.scalars(select(Job.priority)).all() == [Priority.BACKFILL] * 7


def test_backfill_labels_mr_on_request_and_relabel_replaces_its_released_label(store, orthanc):
    options = ["--data-dir", str(store.settings.data_dir)]
    env = {"BODYRANGE_PACS_URL": orthanc.dicomweb_url, "BODYRANGE_MIN_FREE_BYTES": "0"}

    def run_command(*arguments):
        return CliRunner().invoke(app, [*arguments, *options], env=env, catch_exceptions=False).stdout

    assert run_command("backfill", "--modality", "MR").startswith("1 series labelled")
    with store.write_session() as session:
        row = session.scalars(select(SeriesLabel)).one()
        assert row.label.series.modality == "MR"
        row.label = row.label.model_copy(
            update={"status": "unsupported", "reason": "The series is an MR image, not CT."}
        )
        search.index_label(session, row.id, row.label)
    assert run_command("relabel").startswith("1 of 1 series: 1 relabelled")
    assert run_command("relabel").startswith("0 of 0 series")


def test_backfill_applies_inclusive_dates_and_rate_limit(store, series_uids):
    assert run_backfill(store, first=date(1999, 1, 1), last=date(2024, 2, 29), per_minute=300) == {
        "labelled": 4
    }
    assert get_labelled_uids(store) == set(series_uids[1:5])
    with store.read_session() as session:
        times = sorted(session.scalars(select(Job.created_at)))
    assert times[-1] - times[0] > 0.45


def test_backfill_splits_date_range_with_too_many_studies(store, series_uids, monkeypatch):
    monkeypatch.setattr(backfill, "MAX_STUDIES_PER_RANGE", 1)
    assert run_backfill(store, first=date(2024, 1, 1), last=date(2024, 12, 31)) == {"labelled": 4}


def test_backfill_resumes_from_checkpoint(store, series_uids):
    def raise_interrupt(progress, _):
        if progress.day < date(2020, 1, 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_backfill(store, raise_interrupt)
    assert get_labelled_uids(store) == set(series_uids[:4])
    assert run_backfill(store) == {"labelled": 3}


def test_backfill_retries_during_outage(store, orthanc, series_uids):
    errors = []

    def on_progress(progress, error):
        if error:
            errors.append(error)
            orthanc.process or orthanc.start()
        elif progress.series["labelled"] == 1 and not errors:
            orthanc.stop()

    assert "failed" not in run_backfill(store, on_progress, parallel=1)
    assert "cannot be reached" in errors[0] and get_labelled_uids(store) == set(series_uids)


def test_backfill_fails_immediately_if_pacs_is_down_at_start(store, orthanc):
    orthanc.stop()
    try:
        with pytest.raises(BodyrangeError, match="cannot be reached"):
            run_backfill(store)
    finally:
        orthanc.start()


def test_backfill_reports_unreadable_series_and_continues(store, orthanc, make_series):
    (image,) = make_series(every=100, StudyDate="20100101", PixelData=bytes(100))
    orthanc.store_files([builders.to_bytes(image)])
    errors = []
    assert run_backfill(store, lambda _, error: errors.append(error), last=date(2015, 1, 1)) == {
        "failed": 1,
        "labelled": 1,
    }
    assert any(error and image.SeriesInstanceUID in error for error in errors)
