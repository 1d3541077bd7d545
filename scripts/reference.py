"""Generate the tables of docs/reference from the source. Run it as ``python -m scripts.reference``."""

import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer.main
from fastapi import APIRouter
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel, ByteSize, SecretStr
from pydantic.fields import FieldInfo

from bodyrange.app import cli, http
from bodyrange.errors import ERRORS
from bodyrange.labels.csv_export import COLUMN_GROUPS
from bodyrange.labels.filters import FilterFields
from bodyrange.labels.schema import BodyPart, Label, PartInView, Patient, SeriesFacts
from bodyrange.settings import Settings

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs/reference"

_GENERATED_PATTERN = re.compile(r"(?<=from the source\. -->\n).*(?=<!-- /generated -->)", re.DOTALL)
_SETTING_PATTERN = re.compile(r'(?m)^    (\w+): .*\n(?:        .*\n|    \)\n)*    """([^"]+)"""')
"""Matches a setting and its docstring. pydantic can extract these too, but that would slow every start-up."""
_LABEL_OBJECTS = {"patient": Patient, "series": SeriesFacts, "body_part": BodyPart, "parts.NAME": PartInView}


def render_pages() -> dict[Path, str]:
    """Return the expected text of each page. Text outside the markers is retained."""
    renderers = {
        "api.md": _render_endpoints,
        "commands.md": _render_commands,
        "csv.md": _render_csv_columns,
        "errors.md": _render_errors,
        "filters.md": _render_filters,
        "label.md": _render_label,
        "settings.md": _render_settings,
    }
    pages = {}
    for name, render in renderers.items():
        before, after = _GENERATED_PATTERN.split((REFERENCE_DIRECTORY / name).read_text(encoding="utf-8"))
        pages[REFERENCE_DIRECTORY / name] = f"{before}\n{render().strip()}\n\n{after}"
    return pages


def _format_table(columns: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [
        "| " + " | ".join(" ".join(str(cell).split()) for cell in row) + " |" for row in (columns, *rows)
    ]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n".join(lines) + "\n\n"


def _render_settings() -> str:
    """Render one table per section comment in ``Settings``."""
    groups = re.split(r"(?m)^    # (.+)\n", inspect.getsource(Settings))[1:]
    text = ""
    for title, source in zip(groups[::2], groups[1::2], strict=True):
        rows = [
            (f"`BODYRANGE_{name.upper()}`", _format_setting_default(Settings.model_fields[name]), meaning)
            for name, meaning in _SETTING_PATTERN.findall(source)
        ]
        text += f"## {title}\n\n" + _format_table(["Setting", "Default", "Meaning"], rows)
    return text


def _format_setting_default(field: FieldInfo) -> str:
    default = field.default
    if field.title:
        return field.title
    if isinstance(default, ByteSize):
        return f"`{default.human_readable().replace('.0', '')}`"
    if isinstance(default, bool):
        return f"`{str(default).lower()}`"
    if default in (None, [], {}, SecretStr("")):
        return "none"
    return f"`{default}`"


def _render_errors() -> str:
    by_status = sorted(ERRORS.items(), key=lambda item: (item[1].status or 1000, item[0]))
    rows = [(spec.status or "", f"`{code}`", spec.meaning) for code, spec in by_status]
    return _format_table(["Status", "Code", "Meaning"], rows)


def _render_filters() -> str:
    return _format_table(["Filter", "Finds"], _iter_field_descriptions(FilterFields))


def _render_csv_columns() -> str:
    rows = [
        (", ".join(f"`{name}`" for name in group.list_names()), group.description) for group in COLUMN_GROUPS
    ]
    return _format_table(["Columns, in order", "Contain"], rows)


def _render_label() -> str:
    text = _format_table(["Field", "Meaning"], _iter_field_descriptions(Label))
    for name, model in _LABEL_OBJECTS.items():
        text += _format_table([f"In `{name}`", "Meaning"], _iter_field_descriptions(model))
    return text


def _iter_field_descriptions(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Yield field names and descriptions. A field without a description shares the next field's row."""
    names = []
    for name, field in (model.model_fields | model.model_computed_fields).items():
        names.append(f"`{name}`")
        if field.description:
            choices = ", ".join(
                f"`{choice}`" for choice in _get_literal_values(getattr(field, "annotation", None))
            )
            listed = not choices or all(choice in field.description for choice in choices.split(", "))
            yield ", ".join(names), field.description if listed else f"{choices}. {field.description}"
            names = []
    assert not names, f"{names} of {model.__name__} need a description"


def _get_literal_values(annotation: Any) -> list[str]:
    """Return the values of a ``Literal``, or of an optional or repeated one."""
    literals = [item for item in (annotation, *get_args(annotation)) if get_origin(item) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def _render_commands() -> str:
    text = ""
    for name, command in typer.main.get_command(cli.app).commands.items():
        rows = [
            (_format_parameter_name(item), f"{item.help} {_format_parameter_default(item)}")
            for item in command.params
        ]
        text += f"## {name}\n\n{command.help}\n\n" + _format_table([f"`bodyrange {name}`", "Meaning"], rows)
    return text


def _format_parameter_name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{parameter.name.upper()}`"
    return ", ".join(f"`{name}`" for name in parameter.opts + parameter.secondary_opts)


def _format_parameter_default(parameter: Any) -> str:
    if parameter.required:
        return "" if parameter.param_type_name == "argument" else "Required."
    if parameter.default is None or parameter.default is False:
        return ""
    return f"Default: `{parameter.opts[0] if parameter.default is True else parameter.default}`."


def _render_endpoints() -> str:
    groups = defaultdict(list)
    for route in _iter_api_routes():
        [method] = route.methods
        scopes = " and ".join(sorted(set(_iter_required_scopes(route.dependant)))) or "none"
        purpose = route.description.split("\n\n")[0]
        group = route.tags[0] if route.tags else "Series"
        groups[group].append((f"`{method} {route.path_format}`", scopes, purpose))
    return "".join(_format_table([title, "Scope", "Does"], rows) for title, rows in sorted(groups.items()))


def _iter_api_routes() -> Iterator[APIRoute]:
    """Yield the routes in the OpenAPI document, except DICOMweb's."""
    for module_info in pkgutil.walk_packages(http.__path__, f"{http.__name__}."):
        module = importlib.import_module(module_info.name)
        for _, router in inspect.getmembers(module, lambda member: isinstance(member, APIRouter)):
            listed = [item for item in router.routes if isinstance(item, APIRoute) and item.include_in_schema]
            yield from (item for item in listed if item.path.startswith("/v1/") or "Operations" in item.tags)


def _iter_required_scopes(dependant: Dependant) -> Iterator[str]:
    """Yield the scopes that a route's dependencies require, from their closure variable ``scope``."""
    for item in dependant.dependencies:
        if inspect.isfunction(item.call) and (
            scope := inspect.getclosurevars(item.call).nonlocals.get("scope")
        ):
            yield scope
        yield from _iter_required_scopes(item)


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, encoding="utf-8")
