"""Query parameters and responses of the endpoints that answer in JSON or CSV."""

from collections.abc import Iterable
from itertools import batched
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from bodyrange.labels.csv_export import CsvFormat, split_column_names
from bodyrange.labels.filters import Filters

CSV_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}
_CSV_LINES_PER_CHUNK = 500
"""Lines are streamed in chunks, because each chunk costs a thread switch."""


class TableQuery(Filters):
    """Filters, and the format of the response."""

    format: Literal["json", "csv"] | None = Field(
        None, description="The response format. It overrides `Accept`."
    )
    columns: list[str] = Field([], description="The CSV columns to return, separated by commas.")
    excel: bool = Field(False, description="CSV in which Excel keeps accents and leading zeros.")
    semicolons: bool = Field(False, description="CSV with semicolons and decimal commas.")

    def get_csv_format(self, request: Request, *, is_default: bool = False) -> CsvFormat | None:
        """Return the requested CSV format, or None for JSON. Any CSV option implies CSV.

        With ``is_default``, the response is CSV unless the request asks for JSON.
        """
        accept = request.headers.get("accept", "")
        prefers_csv = (
            not accept.startswith("application/json") if is_default else accept.startswith("text/csv")
        )
        has_csv_option = self.columns or self.excel or self.semicolons
        if self.format == "json" or not (self.format or has_csv_option or prefers_csv):
            return None
        return CsvFormat(";" if self.semicolons else ",", self.excel, split_column_names(self.columns))


def stream_csv(lines: Iterable[str], file_name: str, headers: dict[str, str] | None = None) -> Response:
    """Return a response that downloads the CSV ``lines`` as ``file_name``."""
    chunks = map("".join, batched(lines, _CSV_LINES_PER_CHUNK, strict=False))
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"', **(headers or {})}
    return StreamingResponse(chunks, headers=headers, media_type="text/csv")
