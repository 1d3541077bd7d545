"""Rejection of query parameters that an endpoint would otherwise ignore."""

from collections import Counter
from typing import get_args, get_origin

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute

from bodyrange.errors import BodyrangeError

_API_PREFIX = "/v1/"
"""Only this API is checked. DICOMweb clients send optional parameters that a server may ignore."""


async def validate_query_parameters(request: Request) -> None:
    """Raise ``invalid_request`` for an unknown parameter, or for a repeated one that takes a single value."""
    if not request.scope["query_string"] or not request.scope["route"].path.startswith(_API_PREFIX):
        return
    is_repeatable = _list_query_parameters(request.scope["route"])
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in is_repeatable:
            raise BodyrangeError(
                "invalid_request",
                f"There is no query parameter {name[:40]!r}. {_describe_parameters(list(is_repeatable))}",
            )
        if count > 1 and not is_repeatable[name]:
            raise BodyrangeError(
                "invalid_request", f"The query parameter {name} takes one value, but has {count}."
            )


def _list_query_parameters(route: APIRoute) -> dict[str, bool]:
    """Return whether each query parameter of ``route`` may be repeated, by name."""
    return {
        field.alias: any(
            get_origin(annotation) in (list, tuple)
            for annotation in (field.field_info.annotation, *get_args(field.field_info.annotation))
        )
        for field in get_flat_params(route.dependant)
        if not isinstance(field.field_info, params.Path | params.Header | params.Cookie)
    }


def _describe_parameters(names: list[str]) -> str:
    positive_names = [name for name in names if not name.startswith("not_")]
    negation_hint = ", or not_ before a filter's name" if len(positive_names) < len(names) else ""
    return f"Use {', '.join(positive_names)}{negation_hint}." if names else "This endpoint takes none."
