"""A file that crashes or hangs a native decoder fails only its own job."""

import pytest

from tests import builders


@pytest.mark.parametrize(
    ("mode", "settings", "code"),
    [
        ("crash", {"job_attempts": 2}, "worker_lost"),
        ("hang", {"job_attempts": 1, "job_timeout_s": 4}, "timed_out"),
        ("hang with the GIL", {"job_attempts": 1, "worker_silence_s": 4}, "worker_lost"),
    ],
)
def test_decoder_fault_fails_job_after_max_attempts_and_next_job_succeeds(
    make_service, fault_injector, make_small_zip, mode, settings, code
):
    fault_injector.set_mode(mode)
    with make_service(env=fault_injector.env, **settings) as service:
        failing_job_id, valid_job_id = (
            service.submit(builders.make_zip(fault_injector.make_jpeg_ls_series())),
            service.submit(make_small_zip()),
        )
        failed = service.wait_for_job(failing_job_id)
        assert (failed["state"], failed["attempts"]) == ("failed", settings["job_attempts"])
        assert failed["error"]["code"] == code and "decoder" in failed["error"]["detail"]
        assert service.wait_for_job(valid_job_id)["series"][0]["status"] == "located"
