import pickle

import pytest

from bodyrange.errors import ERRORS, BodyrangeError, PacsError, PacsOutageError, PacsRefusedError


@pytest.mark.parametrize("code", ERRORS)
def test_error_is_a_pacs_error_if_its_status_is_a_gateway_error(code):
    assert isinstance(BodyrangeError(code, "message"), PacsError) == (ERRORS[code].status in (502, 504))


def test_refusal_is_not_an_outage():
    assert isinstance(BodyrangeError("pacs_timeout", "message"), PacsOutageError)
    assert not isinstance(BodyrangeError("pacs_refused", "message"), PacsOutageError)


def test_pickled_error_keeps_class_code_and_message():
    error = pickle.loads(pickle.dumps(BodyrangeError(code="pacs_refused", message="HTTP 400")))
    assert (type(error), error.code, str(error)) == (PacsRefusedError, "pacs_refused", "HTTP 400")
