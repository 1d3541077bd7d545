"""Coded reasons why a file, an instance or a series cannot be labelled."""

from enum import StrEnum
from typing import Any, Self


class ReasonCode(StrEnum):
    """What programs compare instead of a reason's text. Labels store these values: do not change them."""

    LOCALIZER = "localizer"
    SCREEN_CAPTURE = "screen_capture"
    """A dose screen, protocol page or other screen capture."""
    DOCUMENT = "document"
    """A structured report, key object selection, presentation state or encapsulated document."""
    NOT_CT = "not_ct"
    NO_IMAGE = "no_image"
    NOT_HOUNSFIELD = "not_hounsfield"
    ANIMAL = "animal"
    NO_GEOMETRY = "no_geometry"
    """A CT image without a position, an orientation or a pixel spacing."""
    UNDECODABLE = "undecodable"
    TOO_FEW_REFORMATS = "too_few_reformats"
    NOT_PARALLEL = "not_parallel"
    """Reformats at many angles about one axis."""
    DAMAGED = "damaged"
    UNSUPPORTED_FORMAT = "unsupported_format"
    """A recognized file format that is not read, such as PNG."""
    UNRECOGNIZED_FILE = "unrecognized_file"
    """An empty file, or one in no recognized format."""


class Reason(str):
    """A message (it is a ``str``) with a ``code``, so that it can be reworded without changing behaviour.

    It keeps its code as the ``message`` of a ``BodyrangeError`` and as the ``reason`` of a ``SkippedFile``.
    """

    code: ReasonCode
    cause: str | None
    """For ``ReasonCode.DAMAGED``, the description of the damage without the message's prefix."""

    def __new__(cls, code: ReasonCode, text: str, cause: str | None = None) -> Self:
        reason = super().__new__(cls, text)
        reason.code, reason.cause = code, cause
        return reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, str(self), self.cause)

    @classmethod
    def from_damage(cls, cause: str) -> Self:
        return cls(ReasonCode.DAMAGED, f"damaged: {cause}", cause)


def get_reason_code(message: str | None) -> ReasonCode | None:
    """Return the code of ``message`` if it is a ``Reason``, otherwise None."""
    return message.code if isinstance(message, Reason) else None


def get_cause(message: str) -> str:
    """Return the damage that ``message`` reports if it came from ``Reason.from_damage``, otherwise itself."""
    return message.cause if isinstance(message, Reason) and message.cause else message
