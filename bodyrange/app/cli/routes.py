"""The ``routes`` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from sqlalchemy import select

from bodyrange.app.cli.common import DataDirOption, print_message
from bodyrange.errors import BodyrangeError
lazy from bodyrange.app.service import set_private_umask
lazy from bodyrange.archive.routes_file import RoutesFile
lazy from bodyrange.archive.routing_rules import Route
lazy from bodyrange.archive.search import search_labels
lazy from bodyrange.labels.filters import Filters
lazy from bodyrange.settings import load_settings
lazy from bodyrange.store.database import Database, open_store
lazy from bodyrange.store.tables import SeriesLabel
lazy from bodyrange.workers.outbox.route_reports import (
    RouteDelivery,
    SeriesExplanation,
    SeriesSummary,
    explain_series,
)

commands = typer.Typer()


@commands.command("routes")
def check_routes(
    file: Annotated[Path | None, typer.Argument(help="The TOML file. Default: BODYRANGE_ROUTES.")] = None,
    data_dir: DataDirOption = None,
    series_uid: Annotated[
        str | None, typer.Option("--series", help="Explain each route for the series with this UID.")
    ] = None,
    accession: Annotated[
        str | None, typer.Option(help="Explain each route for the series with this accession number.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="Number of most recent series to evaluate.")] = 1000,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Validate a routes file, and show which stored series each route matches, and why. Sends nothing."""

    if file and not file.is_file():
        raise BodyrangeError("not_found", f"There is no file {file}.")
    settings = load_settings(routes=file, data_dir=data_dir)
    if settings.routes is None:
        raise BodyrangeError("bad_setting", "Name a routes file, or set BODYRANGE_ROUTES.")
    config = RoutesFile(settings).config
    for name, destination in config.destinations.items():
        if destination.token_file and not destination.token_file.is_file():
            print_message(f"warning: {name} has no token yet: there is no file {destination.token_file}.")

    explanations = []
    if settings.database_url or (settings.data_dir / "bodyrange.sqlite").exists():
        set_private_umask()
        with open_store(settings) as (database, _):
            series_uids = [series_uid] if series_uid else _list_series_uids(database, accession, limit)
            with database.read_session() as session:
                explanations = [explain_series(session, config, uid, settings) for uid in series_uids]
    else:
        print_message(f"No series is stored in {settings.data_dir}.")

    if series_uid or accession:
        if not explanations:
            raise BodyrangeError("series_not_found", "No labelled series has this UID or accession number.")
        rows = [explanation.model_dump(mode="json") for explanation in explanations]
        lines = [line for explanation in explanations for line in _format_explanation(explanation)]
    else:
        rows = [_summarize_route(route, explanations) for route in config.routes.values()]
        lines = [line for row in rows for line in _format_route(row)]
    print(json.dumps(rows) if as_json else "\n".join([f"{settings.routes} is valid.", *lines]))


def _list_series_uids(database: Database, accession: str | None, limit: int) -> list[str]:
    if accession:
        page = search_labels(database, Filters.parse({"accession": accession}), max(1, limit))
        return [str(label.series_uid) for label in page.labels]
    with database.read_session() as session:
        return list(
            session.scalars(select(SeriesLabel.series_uid).order_by(SeriesLabel.id.desc()).limit(limit))
        )


def _summarize_route(route: Route, explanations: list[SeriesExplanation]) -> dict[str, Any]:
    """Return the JSON of ``route`` with the series that it selects or skips, whatever their source."""
    rows = []
    for series in explanations:
        explanation = next(item for item in series.routes if item.name == route.name)
        source = next(condition for condition in explanation.conditions if condition.filter == "sources")
        if explanation.instances or explanation.skipped:
            row = series.model_dump(mode="json", exclude={"routes"})
            row |= explanation.model_dump(mode="json", include={"instances", "skipped", "deliveries"})
            rows.append({"route": route.name, "source": source.actual, "seen": source.passed} | row)
    return {"name": route.name, "send": route.send, "to": route.to, "series": rows}


def _format_route(route: dict[str, Any]) -> Iterator[str]:
    match_count = sum(1 for row in route["series"] if row["seen"] and not row["skipped"])
    yield f"\n{route['name']}: sends {route['send']} to {', '.join(route['to'])}, and would take {match_count} series"
    for row in route["series"]:
        outcome = f"skipped: {row['skipped']}" if row["skipped"] else _format_instance_count(row["instances"])
        source_text = "" if row["seen"] else f" (only if `sources` had {row['source']})"
        yield f"  {_format_series(SeriesSummary(**row))}  {outcome}{source_text}"
        yield from (_format_delivery(RouteDelivery(**item), row["series_uid"]) for item in row["deliveries"])


def _format_explanation(series: SeriesExplanation) -> Iterator[str]:
    yield f"\n{_format_series(series)}"
    for route in series.routes:
        yield f"  {route.name}: {'matches' if route.matched else 'skipped' if route.skipped else 'does not match'}"
        for condition in route.model_dump(mode="json")["conditions"]:
            expected, actual = (
                json.dumps(condition[key], ensure_ascii=False) for key in ("expected", "actual")
            )
            result = "pass" if condition["passed"] else "FAIL"
            yield f"    {result}  {condition['filter']}: expected {expected}, actual {actual}"
        yield from (f"    {note}" for note in filter(None, [route.skipped, *route.notes]))
        yield from (_format_delivery(delivery, series.series_uid) for delivery in route.deliveries)


def _format_series(series: SeriesSummary) -> str:
    description = "".join(filter(str.isprintable, series.description or "no description"))
    return f"{series.series_uid}  {series.date or 'no date'}  {description}"


def _format_delivery(delivery: RouteDelivery, series_uid: str) -> str:
    text = f"    {delivery.state.replace('_', ' ')}: to {delivery.destination}"
    if delivery.series_uid != series_uid:
        text += f", prior {_format_series(delivery)}"
    if delivery.accepted_at:
        count = _format_instance_count(delivery.instances or 0)
        text += f", {count} accepted by {delivery.accepted_at:%Y-%m-%d %H:%M:%S} UTC"
    return f"{text}. {delivery.error}" if delivery.error else text


def _format_instance_count(count: int) -> str:
    return "1 instance" if count == 1 else f"{count} instances"
