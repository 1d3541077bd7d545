"""The filter options that ``label`` and ``extract`` share. Each may be given several times."""

from typing import Annotated, Any

import typer


def _make_option(help: str, metavar: str = "TEXT") -> Any:
    return typer.Option(
        help=help, metavar=metavar, rich_help_panel="Filters: a series must match all of them"
    )


Part = Annotated[list[str] | None, _make_option("A part in view, such as liver, L3, T12..L5 or 0.62..0.85.")]
Coverage = Annotated[list[str] | None, _make_option("Coverage of --part: complete or partial.")]
Contrast = Annotated[
    list[str] | None, _make_option("none, arterial, venous, late, or enhanced for any phase.")
]
Vertebra = Annotated[list[str] | None, _make_option("A vertebra whose centre is in view.")]
Status = Annotated[list[str] | None, _make_option("located, uncertain or unsupported.")]
Found = Annotated[list[str] | None, _make_option("The detected body part term, such as CHEST.")]
Plane = Annotated[list[str] | None, _make_option("axial, coronal or sagittal.")]
MaxThickness = Annotated[list[str] | None, _make_option("Maximum slice thickness.", "MM")]
Where = Annotated[
    list[str] | None,
    _make_option("Any search filter, such as agrees=false or not_station=CT1.", "NAME=VALUE"),
]


def collect_values(where: list[str] | None, **named_filters: list[str] | None) -> dict[str, list[str]]:
    """Merge the ``NAME=VALUE`` items of ``where`` with ``named_filters``, for ``Filters.parse``."""
    values = {name: list(value) for name, value in named_filters.items() if value}
    for condition in where or []:
        name, equals, value = condition.partition("=")
        if not equals:
            raise typer.BadParameter(f"--where takes NAME=VALUE, not {condition!r}")
        values.setdefault(name.strip().replace("-", "_"), []).append(value)
    return values
