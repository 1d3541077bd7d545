"""The ``serve``, ``worker``, ``backfill`` and ``relabel`` commands."""

from contextlib import closing
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from bodyrange.app.cli.common import DataDirOption, StatusLine
from bodyrange.errors import BodyrangeError
from bodyrange.modalities import MODALITIES
lazy from bodyrange.app import service
lazy from bodyrange.app.service import set_private_umask
lazy from bodyrange.pacs import PacsClient
lazy from bodyrange.settings import load_settings
lazy from bodyrange.store.context import open_context
lazy from bodyrange.workers.backfill import Backfill, BackfillOptions, BackfillProgress
lazy from bodyrange.workers.batch_jobs import BatchJobSubmitter, Relabeller, RelabelProgress
lazy from bodyrange.workers.queue.processes import count_local_workers

commands = typer.Typer()

ModalityChoice = StrEnum("ModalityChoice", {name: name for name in MODALITIES})  # type: ignore[misc]
"""Typer accepts a list of enum members, but not of literals."""
RateOption = Annotated[float | None, typer.Option(min=0.001, help="Maximum number of series per minute.")]
ParallelOption = Annotated[int, typer.Option(min=1, help="Maximum number of series queued or running.")]


@commands.command("serve")
def run_serve_command(
    host: Annotated[
        str | None,
        typer.Option(
            help="Address to listen on. A non-loopback address requires tokens.", show_default="127.0.0.1"
        ),
    ] = None,
    port: Annotated[int | None, typer.Option(help="0 selects a free port.", show_default="8000")] = None,
    data_dir: DataDirOption = None,
    workers: Annotated[
        int | None, typer.Option(help="Number of concurrent jobs.", show_default="one per core, up to 4")
    ] = None,
    first_token: Annotated[
        bool, typer.Option("--first-token", help="Create an admin token if no token exists.")
    ] = False,
) -> None:
    """Run the complete service on this machine. Other settings come from BODYRANGE_* variables."""

    settings = load_settings(host=host, port=port, data_dir=data_dir, workers=workers)
    service.run_service(settings, create_first_token=first_token)


@commands.command("worker")
def run_worker_command(
    data_dir: DataDirOption = None,
    count: Annotated[int, typer.Option(min=1, help="Number of concurrent jobs.")] = 1,
    only_check: Annotated[
        bool,
        typer.Option(
            "--check", help="Start nothing; exit with 1 unless --count workers are alive on this host."
        ),
    ] = False,
) -> None:
    """Run an additional worker that shares a service's Redis, database and data directory."""

    settings = load_settings(data_dir=data_dir)
    if only_check:
        live_count = count_local_workers(settings)
        print(f"Live workers on this host: {live_count}.")
        raise typer.Exit(live_count < count)
    service.run_workers(settings, count)


def _make_date_option(name: str, help: str) -> Any:
    return typer.Option(name, formats=["%Y-%m-%d", "%Y%m%d"], metavar="DATE", help=help)


@commands.command("backfill")
def run_backfill_command(
    start_date: Annotated[
        datetime | None, _make_date_option("--from", "The earliest study date, as 2020-12-31.")
    ] = None,
    end_date: Annotated[datetime | None, _make_date_option("--to", "The latest study date.")] = None,
    modality: Annotated[
        list[ModalityChoice] | None,
        typer.Option(case_sensitive=False, help="The modality to label; may be repeated.", show_default="CT"),
    ] = None,
    rate: RateOption = None,
    parallel: ParallelOption = 4,
    page_size: Annotated[int, typer.Option(min=1, help="Number of results per PACS query.")] = 500,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start from the beginning instead of resuming.")
    ] = False,
    data_dir: DataDirOption = None,
) -> None:
    """Label the series already in the PACS at BODYRANGE_PACS_URL, newest first. Run it again to resume."""

    if start_date and start_date > (end_date or datetime.now()):
        raise BodyrangeError("bad_dates", "--from is later than --to, which defaults to today.")
    options = BackfillOptions(
        start_date and start_date.date(),
        end_date and end_date.date(),
        rate,
        parallel,
        page_size,
        modalities=frozenset(name for name in MODALITIES if name in (modality or [ModalityChoice("CT")])),
    )
    settings = load_settings(data_dir=data_dir)

    def format_counts(progress: BackfillProgress) -> str:
        template = "{labelled} series labelled, {known} known already, {failed} failed"
        return template.format_map(progress.series)

    def on_progress(progress: BackfillProgress, error: str | None) -> None:
        status.update(
            f"{progress.day or 'other dates'}: {format_counts(progress)}",
            error,
            should_log=bool(progress.series),
        )

    set_private_umask()
    with (
        PacsClient(settings) as pacs,
        open_context(settings) as context,
        StatusLine("Searching") as status,
    ):
        progress = Backfill(pacs, options, on_progress, context).run(restart=restart)
    print(f"{format_counts(progress)}.")
    raise typer.Exit(bool(progress.series["failed"]))


@commands.command("relabel")
def run_relabel_command(
    include_current: Annotated[
        bool, typer.Option("--all", help="Include the series that the current bank labelled.")
    ] = False,
    rate: RateOption = None,
    parallel: ParallelOption = 4,
    data_dir: DataDirOption = None,
) -> None:
    """Relabel the series that an older bank labelled, preserving corrections. Run it again to resume."""

    def format_counts(progress: RelabelProgress) -> str:
        template = "{relabelled} relabelled, {kept} kept because their pixels are gone, {failed} failed"
        return f"{progress.series.total()} of {progress.total} series: {template.format_map(progress.series)}"

    settings = load_settings(data_dir=data_dir)
    set_private_umask()
    with (
        open_context(settings) as context,
        closing(BatchJobSubmitter(context, rate)) as submitter,
        StatusLine("Looking for old labels") as status,
    ):
        relabelling = Relabeller(
            submitter, lambda current, error: status.update(format_counts(current), error), context
        )
        progress = relabelling.run(parallel, include_current=include_current)
    print(f"{format_counts(progress)}.")
    raise typer.Exit(bool(progress.series["failed"]))
