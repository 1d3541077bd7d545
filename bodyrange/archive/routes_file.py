"""The routes file: parsing with line numbers in errors, reloading, and the deliveries that it authorizes."""

import hashlib
import logging
import re
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel, ValidationError
from sqlalchemy import ColumnElement, false, func, or_, update
from sqlalchemy.orm import Session

from bodyrange.archive.routing_rules import Route, RouteCondition
from bodyrange.errors import BodyrangeError, describe_validation_error
from bodyrange.pacs.connection import Destination
from bodyrange.settings import Settings, validate_remote_url
from bodyrange.store import outbox
from bodyrange.store.tables import Delivery

log = logging.getLogger(__name__)

_RESERVED_DESTINATION_NAMES = (*outbox.BUILT_IN_DESTINATIONS, "all")
_DESTINATION_NAME_PATTERN = re.compile(r"[ -.0-~]{1,64}")
"""Printable ASCII without a slash, because the name appears in URLs."""
_ROUTE_HEADER_PATTERN = re.compile(r"\s*\[\[\s*route\s*\]\]")
_PATH_KEYS = ("token_file", "ca_file", "cert_file", "key_file")


def compute_delivery_digest(route: Route | None, destination: Destination) -> str:
    """Return the ``Delivery.route_digest`` for ``route`` and the URL of ``destination``.

    ``route`` is None for a delivery that an operator has approved, whatever its route says.
    """
    return hashlib.sha256(f"{route and route.digest} {destination.url}".encode()).hexdigest()[:32]


@dataclass(frozen=True)
class RoutingConfig:
    """The destinations and the routes of a routes file, by name."""

    destinations: dict[str, Destination] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)

    def get_route(self, name: str) -> Route:
        """Return the route ``name``. Raises ``not_found`` if there is none."""
        if name not in self.routes:
            raise BodyrangeError("not_found", "BODYRANGE_ROUTES has no route of this name.")
        return self.routes[name]

    def build_authorized_condition(self, name: str, destination: Destination) -> ColumnElement[bool]:
        """Return a condition on ``Delivery``: it may be sent to ``destination``, whose name is ``name``."""
        routes = [route for route in self.routes.values() if name in route.to]
        keys = [compute_delivery_digest(route, destination) for route in (None, *routes)]
        keys += [route.name for route in routes]  # A delivery of release 0.2.0 has no digest.
        return (Delivery.destination == name) & func.coalesce(Delivery.route_digest, Delivery.route).in_(keys)

    def build_held_condition(self) -> ColumnElement[bool]:
        """Return a condition on ``Delivery``: its route or its destination's URL has changed since it was queued."""
        is_authorized = or_(
            false(), *(self.build_authorized_condition(*item) for item in self.destinations.items())
        )
        return Delivery.destination.not_in(outbox.BUILT_IN_DESTINATIONS) & ~is_authorized

    def release_held_deliveries(self, session: Session, name: str, series_uid: str | None) -> None:
        """Approve the pending held deliveries to the destination ``name``, or one series', for its current URL."""
        if destination := self.destinations.get(name):
            statement = update(Delivery).filter_by(
                destination=name, **{"series_uid": series_uid} if series_uid else {}
            )
            statement = statement.where(Delivery.due_at.is_not(None), self.build_held_condition())
            session.execute(statement.values(route_digest=compute_delivery_digest(None, destination)))


class RoutesFile:
    """The latest valid content of the file ``BODYRANGE_ROUTES``. It is empty if that setting is unset.

    Attributes:
        config: The routes in force. It is replaced, never modified, so any thread may read it.
        loaded_at: When ``config`` was read.
        error: Why the file's current content is not in force, or None.

    Raises:
        BodyrangeError: ``bad_routes`` if the file is invalid at construction.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.config, self.loaded_at = RoutingConfig(), time.time()
        self.error: str | None = None
        self._loaded_content = self._polled_content = b""
        if settings.routes:
            self._load_content(settings.routes, settings.routes.read_bytes())

    def reload_if_changed(self) -> None:
        """Load the file if it has changed. Call it periodically, from one thread.

        The content must be the same in two consecutive calls, so that a partly written file is not loaded.
        """
        if (path := self._settings.routes) is None:
            return
        try:
            previous_content, self._polled_content = self._polled_content, path.read_bytes()
            if self._polled_content != previous_content:
                return
            if self._polled_content != self._loaded_content:
                self._load_content(path, self._polled_content)
                log.info("Reloaded %s, which has %d routes.", path, len(self.config.routes))
            self.error = None
        except (BodyrangeError, OSError) as error:
            if str(error) != self.error:
                log.error("The previous routes stay in force. %s", error)
            self.error = str(error)

    def _load_content(self, path: Path, content: bytes) -> None:
        self.config = _RoutesFileParser(path, content, self._settings).parse()
        self._loaded_content, self.loaded_at = content, time.time()


class _RoutesFileParser:
    def __init__(self, path: Path, content: bytes, settings: Settings) -> None:
        self._path, self._settings = path, settings
        try:
            text = content.decode("utf-8-sig")
            self._document = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise BodyrangeError("bad_routes", f"{path} is not TOML in UTF-8: {error}.") from None
        self._lines = text.splitlines()

    def parse(self) -> RoutingConfig:
        for name in self._document.keys() - {"destinations", "route"}:
            self._raise_error(
                self._find_line(0, name), f"There is no section {name}. Use [destinations] and [[route]]."
            )
        destination_table = self._document.get("destinations", {})
        route_tables = self._document.get("route", [])
        if not isinstance(destination_table, dict):
            self._raise_error(
                self._find_line(0, "destinations"), "Write [destinations], and under it NAME = URL."
            )
        if not (isinstance(route_tables, list) and all(isinstance(table, dict) for table in route_tables)):
            self._raise_error(
                self._find_line(0, "route"), "Begin each route with [[route]], in double brackets."
            )
        destinations = {
            name: self._parse_destination(name, value) for name, value in destination_table.items()
        }

        start_lines = [
            line_index for line_index, line in enumerate(self._lines) if _ROUTE_HEADER_PATTERN.match(line)
        ]
        routes: dict[str, Route] = {}
        for index, table in enumerate(route_tables):
            start_line = start_lines[index] if index < len(start_lines) else self._find_line(0, "route")
            route = self._parse_route(table, start_line)
            if route.name in routes:
                self._raise_error(
                    self._find_line(start_line, "name"), f"There is a route named {route.name!r} already."
                )
            for name in set(route.to) - destinations.keys():
                defined_names = ", ".join(destinations) or "none"
                self._raise_error(
                    self._find_line(start_line, "to"),
                    f"There is no destination {name!r}. [destinations] has {defined_names}.",
                )
            routes[route.name] = route
        return RoutingConfig(destinations, routes)

    def _parse_destination(self, name: str, value: Any) -> Destination:
        """Parse one destination. It inherits the local AE title and the timeout, never the PACS credentials."""
        start_line = self._find_line(self._find_line(0, "destinations"), name)
        if name in _RESERVED_DESTINATION_NAMES or not _DESTINATION_NAME_PATTERN.fullmatch(name):
            self._raise_error(
                start_line,
                "A destination name must be ASCII without a slash, and none of "
                f"{', '.join(_RESERVED_DESTINATION_NAMES)}.",
            )
        if not isinstance(value, dict):
            try:
                validate_remote_url(str(value))
            except ValueError as error:
                self._raise_error(start_line, f"The URL is not valid: {error}.")
        table = dict(value) if isinstance(value, dict) else {"url": value}
        for key in _PATH_KEYS:
            if isinstance(table.get(key), str):
                table[key] = self._path.resolve().parent / table[key]
        defaults = {
            "calling_ae_title": self._settings.dicom_ae_title,
            "timeout_s": self._settings.pacs_timeout_s,
        }
        return self._validate_table(
            Destination, defaults | table | {"name": f"The destination {name}"}, start_line, ""
        )

    def _parse_route(self, table: dict[str, Any], start_line: int) -> Route:
        if isinstance(table.get("when"), dict):
            self._validate_table(RouteCondition, table["when"], self._find_line(start_line, "when"), "")
        return self._validate_table(Route, table, start_line, "send")

    def _validate_table[Model: BaseModel](
        self, model: type[Model], table: dict[str, Any], start_line: int, fallback_key: str
    ) -> Model:
        """Validate ``table`` as ``model``. An error from a model validator is reported at ``fallback_key``."""
        try:
            return model.model_validate(table)
        except BodyrangeError as error:
            self._raise_error(
                self._find_line(start_line, fallback_key) if fallback_key else start_line, error.message
            )
        except ValidationError as error:
            key, message = describe_validation_error(error, model)
            self._raise_error(self._find_line(start_line, key) if key else start_line, message)

    def _find_line(self, start_line: int, key: str) -> int:
        """Return the index of the first line from ``start_line`` that sets ``key`` or opens its table.

        tomllib does not report source positions.
        """
        pattern = re.compile(rf"""(?:^|[\s{{,.\[])["']?{re.escape(key)}["']?\s*[=.\]]""")
        for line_index in range(start_line, len(self._lines)):
            if not self._lines[line_index].lstrip().startswith("#") and pattern.search(
                self._lines[line_index]
            ):
                return line_index
        return start_line

    def _raise_error(self, line_index: int, message: str) -> NoReturn:
        raise BodyrangeError("bad_routes", f"{self._path}, line {line_index + 1}: {message}") from None
