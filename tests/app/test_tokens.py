"""The tokens file and the ``token`` command."""

import pytest
from typer.testing import CliRunner

from bodyrange.app.auth import InvalidTokenError, TokenRegistry
from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.settings import load_settings

PLAIN_FILE = """\
# The ward's tokens: do not share, ever
  # indented
ann:read:a-secret#0123456789  # until May, see ticket:42
bob:write:b-secret-0123456789, cy:admin:c-secret-0123456789
"""


@pytest.fixture
def run_token_command(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(
            app, ["token", *arguments, "--data-dir", tmp_path], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    return run


def load_registry(directory):
    return TokenRegistry(load_settings(data_dir=directory))


def test_new_token_is_hashed_and_has_only_the_labels_scope(tmp_path, run_token_command):
    secret = run_token_command("ann")
    registry = load_registry(tmp_path)
    assert registry.authenticate(secret).scopes == {"labels"}
    assert secret not in registry.file.read_text() + run_token_command("--list")
    assert registry.authenticate(registry.file.read_text().strip().split(":")[2]) is None
    assert registry.file.stat().st_mode & 0o077 == 0


def test_expired_token_is_rejected_and_listed(tmp_path, run_token_command):
    valid, expired = run_token_command("ann", "--days", "1"), run_token_command("bob", "--days", "0")
    assert load_registry(tmp_path).authenticate(valid).name == "ann"
    with pytest.raises(InvalidTokenError, match="expired"):
        load_registry(tmp_path).authenticate(expired)
    assert ["(expired)" in line for line in run_token_command("--list").splitlines()] == [False, False, True]


def test_plain_tokens_and_comments_survive_revoking_and_hashing(tmp_path, run_token_command):
    (tmp_path / "tokens").write_text(PLAIN_FILE)
    registry = load_registry(tmp_path)
    assert registry.authenticate("b-secret-0123456789").name == "bob"
    run_token_command("bob", "--revoke")
    run_token_command("--hash")
    secrets = ("a-secret#0123456789", "b-secret-0123456789", "c-secret-0123456789")
    assert [getattr(registry.authenticate(secret), "name", None) for secret in secrets] == ["ann", None, "cy"]
    text = registry.file.read_text()
    assert "secret" not in text and "# until May, see ticket:42" in text and "  # indented" in text
    with pytest.raises(BodyrangeError, match="no token named bob"):
        run_token_command("bob", "--revoke")


@pytest.mark.parametrize(
    "entry",
    [
        "dan:reed:d-secret-0123456789",
        "dan:read:sha256=0123456789abcdef",
        f"dan:read:sha256={'0' * 64};expires=May",
    ],
)
def test_malformed_entry_is_reported_by_line_and_spares_other_tokens(tmp_path, caplog, entry):
    running = load_registry(tmp_path)
    running.file.write_text(f"{PLAIN_FILE}{entry}\n")
    assert running.authenticate("c-secret-0123456789").name == "cy"
    assert "Line 5 of" in caplog.text and entry not in caplog.text
    with pytest.raises(BodyrangeError, match="Line 5 of"):
        load_registry(tmp_path)
