"""The state machine of a received series."""

import re
from pathlib import Path

import pytest

from bodyrange.archive import series_state
from bodyrange.archive.series_state import SeriesEvent, SeriesState
from tests.workers.outbox.driver import load_received_series, receive_instances

REPOSITORY = Path(__file__).parents[2]
STATE_ATTRIBUTES = "is_stable|receiving_process|interruption|incomplete_reason|is_purged|has_late_instances"


def test_events_apply_only_in_their_source_states(store, make_series):
    chest = make_series(every=20)
    series_uid = chest[0].SeriesInstanceUID
    receive_instances(store, chest[:1])
    for record_event, arguments, expected_state in [
        (series_state.extend_transfer, (series_uid, "process"), SeriesState.RECEIVING),
        (series_state.mark_stable, (series_uid, None), SeriesState.RECEIVING),
        (series_state.end_transfer, ([series_uid], None), SeriesState.IDLE),
        (series_state.mark_stable, (series_uid, "A gap."), SeriesState.INCOMPLETE),
        (series_state.reopen_series, (series_uid,), SeriesState.IDLE),
        (series_state.mark_stable, (series_uid, None), SeriesState.COMPLETE),
        (series_state.extend_transfer, (series_uid, "process"), SeriesState.COMPLETE),
        (series_state.end_transfer, ([series_uid], "Aborted."), SeriesState.COMPLETE),
    ]:
        with store.write_session() as session:
            record_event(session, *arguments)
        assert (row := load_received_series(store, chest)).state == expected_state
    assert row.is_stable and not (row.interruption or row.incomplete_reason or row.receiving_process)
    receive_instances(store, chest[1:])
    assert load_received_series(store, chest).state == SeriesState.IDLE


def test_no_other_module_writes_the_state():
    assignment = re.compile(rf"series\.(state|{STATE_ATTRIBUTES}) \|?= |values\([^)]*\b({STATE_ATTRIBUTES})=")
    writers = [
        path.name for path in REPOSITORY.glob("bodyrange/**/*.py") if assignment.search(path.read_text())
    ]
    assert writers == ["series_state.py"]


@pytest.mark.parametrize("members", [SeriesState, SeriesEvent])
def test_architecture_page_draws_every_state_and_event(members):
    page = (REPOSITORY / "docs/method/architecture.md").read_text()
    assert [member.name for member in members if member.name not in page] == []
