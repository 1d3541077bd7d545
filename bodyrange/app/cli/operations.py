"""The ``token``, ``backup`` and ``restore`` commands."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from bodyrange.app.cli.common import DataDirOption, print_message
lazy from bodyrange.app.auth import TokenRegistry
lazy from bodyrange.app.service import set_private_umask
lazy from bodyrange.settings import load_settings
lazy from bodyrange.store import backup

commands = typer.Typer()


@commands.command("token")
def manage_tokens(
    name: Annotated[
        str | None, typer.Argument(help="The token's owner, as recorded in the audit trail.")
    ] = None,
    scopes: Annotated[
        str, typer.Option(help="Any of metrics, labels, correct, read, write and admin, joined by +.")
    ] = "labels",
    days: Annotated[
        float | None, typer.Option(min=0, max=36500, help="Expire after this many days. Default: never.")
    ] = None,
    should_list: Annotated[bool, typer.Option("--list", help="List the tokens instead.")] = False,
    should_revoke: Annotated[bool, typer.Option("--revoke", help="Remove the token NAME instead.")] = False,
    should_hash: Annotated[
        bool, typer.Option("--hash", help="Replace the plain secrets in the tokens file by digests instead.")
    ] = False,
    data_dir: DataDirOption = None,
) -> None:
    """Create an API token and print its secret, which is not stored. A running service needs no restart."""
    if should_list + should_hash + bool(name) != 1 or (should_revoke and not name):
        raise typer.BadParameter("Give NAME, NAME --revoke, --list or --hash.")
    registry = TokenRegistry(load_settings(data_dir=data_dir))
    if should_list:
        _print_tokens(registry)
    elif name is None:
        if count := sum(not token.is_hashed for token in registry.file_tokens):
            registry.hash_secrets()
        print_message(f"Secrets hashed in {registry.file}: {count}.")
    elif should_revoke:
        registry.revoke(name)
        print_message(f"Revoked {name}.")
    else:
        expires_at = None if days is None else datetime.now(UTC) + timedelta(days=days)
        print(registry.create(name, scopes.replace(",", "+"), expires_at))


def _print_tokens(registry: TokenRegistry) -> None:
    rows = [("NAME", "SCOPES", "EXPIRES", "STORED")]
    for source, tokens in (
        ("BODYRANGE_TOKENS", registry.environment_tokens),
        (registry.file, registry.file_tokens),
    ):
        for token in tokens:
            expiry = f"{token.expires_at:%Y-%m-%d %H:%M} UTC" if token.expires_at else "never"
            expiry += " (expired)" if token.is_expired else ""
            storage = f"{'hashed' if token.is_hashed else 'in plain text'} in {source}"
            rows.append((token.name, "+".join(token.scopes), expiry, storage))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


@commands.command("backup")
def run_backup_command(
    file: Annotated[Path, typer.Argument(help="The zip to write. It contains patient data.", dir_okay=False)],
    data_dir: DataDirOption = None,
) -> None:
    """Write a consistent backup of the database, the stored files and the tokens. The service may be running."""
    set_private_umask()
    _print_manifest(f"Wrote {file}", backup.create_backup(load_settings(data_dir=data_dir), file))


@commands.command("restore")
def run_restore_command(
    file: Annotated[Path, typer.Argument(help="A file written by `bodyrange backup`.")],
    should_replace: Annotated[
        bool, typer.Option("--replace", help="Replace this installation's existing database.")
    ] = False,
    only_check: Annotated[bool, typer.Option("--check", help="Check the file, and restore nothing.")] = False,
    data_dir: DataDirOption = None,
) -> None:
    """Check a backup, and restore it into the data directory and BODYRANGE_DATABASE_URL, of either type."""
    set_private_umask()
    if only_check:
        _print_manifest(f"{file} is intact", backup.check_backup(file))
    else:
        settings = load_settings(data_dir=data_dir)
        _print_manifest(
            f"Restored {file}", backup.restore_backup(settings, file, should_replace=should_replace)
        )


def _print_manifest(prefix: str, manifest: backup.Manifest) -> None:
    counts = manifest.row_counts
    print(
        f"{prefix}: {counts['series']} labels, {counts['instances']} instances and {counts['audit']} audit "
        f"entries, as of {manifest.created_at:%Y-%m-%d %H:%M:%S} UTC."
    )
    if manifest.missing_file_count:
        print_message(
            f"warning: {manifest.missing_file_count} stored files were missing when the backup was made."
        )
