import ast
from pathlib import Path

import bodyrange
from bodyrange.errors import ERRORS
from bodyrange.settings import Settings
from scripts import reference


def test_the_generated_pages_are_up_to_date():
    for path, text in reference.render_pages().items():
        assert path.read_text() == text, "run python -m scripts.reference"


def test_every_setting_is_described_and_listed():
    page = (reference.REFERENCE_DIRECTORY / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `BODYRANGE_{name.upper()}` |" not in page] == []


def test_the_routes_are_listed_with_their_scopes():
    page = (reference.REFERENCE_DIRECTORY / "api.md").read_text()
    for row in ("`GET /healthz` | none", "`POST /v1/jobs` | write", "`GET /v1/series/{uid}/dicom` | read"):
        assert row in page


def find_code_arguments(*function_names):
    """Return the constant first argument of each call to one of ``function_names`` in the source."""
    return {
        call.args[0].value
        for path in Path(bodyrange.__file__).parent.rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call) and ast.unparse(call.func) in function_names
        if call.args and isinstance(call.args[0], ast.Constant)
    }


def test_every_warning_is_listed():
    page = (reference.REFERENCE_DIRECTORY / "label.md").read_text()
    unlisted = {code for code in find_code_arguments("LabelWarning") if f"`{code}`" not in page}
    assert unlisted == {"scale"}  # It always becomes the label's reason.


def test_every_code_that_the_source_raises_is_in_the_table():
    raised = find_code_arguments("BodyrangeError", "Problem.from_code")
    assert "job_not_found" in raised and raised <= ERRORS.keys()
