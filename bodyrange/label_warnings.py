"""Warnings about a series, each with a code. A label's JSON shows only their messages."""

from typing import Any, Self

_FILE_PLACEHOLDER = "{file}"


class LabelWarning(str):
    """A warning message (it is a ``str``) with a ``code`` that programs compare instead of the text.

    ``{file}`` in ``text`` is replaced by ``file``. The file name is stored separately because it may
    contain a patient's name, and so must expire with the upload.
    """

    code: str
    text: str
    file: str | None

    def __new__(cls, code: str, text: str, file: str | None = None) -> Self:
        warning = super().__new__(cls, text.replace(_FILE_PLACEHOLDER, file or "A file", 1))
        warning.code, warning.text, warning.file = code, text, file
        return warning

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.text, self.file)

    def without_file_name(self) -> LabelWarning:
        """Return a copy whose message does not name the file."""
        return LabelWarning(self.code, self.text)


SWAPPED_WARNING = LabelWarning(
    "swapped", "The header swaps head and feet: the slice with the lowest z is the one nearest to the head."
)
YOUNG_CHILD_WARNING = LabelWarning(
    "young_child", "By age or by size the patient is under 12 years, so the label has regions but no organs."
)
