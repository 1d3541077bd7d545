"""The exceptions that reach users, and the table of their stable codes."""

from typing import Any, ClassVar, NamedTuple, Self

lazy from pydantic import BaseModel, ValidationError


class ErrorSpec(NamedTuple):
    """How an error code is reported and documented."""

    status: int | None
    """The HTTP status code, or None if the error occurs only on the command line."""
    meaning: str


ERRORS = {
    "bad_accept": ErrorSpec(400, "The Accept header is malformed."),
    "bad_host": ErrorSpec(400, "The Host header is not one of the allowed hosts."),
    "bad_multipart": ErrorSpec(400, "The multipart body is malformed."),
    "bad_query": ErrorSpec(400, "A search parameter is malformed."),
    "bad_request": ErrorSpec(400, "The request is malformed."),
    "bad_uid": ErrorSpec(400, "A UID is missing or malformed."),
    "body_incomplete": ErrorSpec(400, "The request body ended early. Nothing was stored."),
    "empty_body": ErrorSpec(400, "The request has no body."),
    "unauthorized": ErrorSpec(401, "The request has no valid token."),
    "bad_origin": ErrorSpec(403, "The Origin header is not one of the allowed origins."),
    "forbidden": ErrorSpec(403, "The token lacks the required scope."),
    "bulk_data_not_found": ErrorSpec(404, "The instance has no such bulk data element."),
    "frame_not_found": ErrorSpec(404, "The instance has no such frame."),
    "instance_not_found": ErrorSpec(404, "The series, or the part, has no such instance."),
    "job_not_found": ErrorSpec(404, "There is no such job."),
    "not_found": ErrorSpec(404, "There is no such endpoint, file or directory."),
    "part_not_found": ErrorSpec(404, "The series or study does not show the part."),
    "preview_not_found": ErrorSpec(404, "The series is not a CT or MR volume, so it has no preview."),
    "prototype_not_found": ErrorSpec(404, "The series is not a prototype."),
    "series_not_found": ErrorSpec(404, "There is no such series."),
    "study_not_found": ErrorSpec(404, "There is no such study."),
    "method_not_allowed": ErrorSpec(405, "The endpoint does not support this HTTP method."),
    "not_acceptable": ErrorSpec(406, "No supported media type or transfer syntax matches the Accept header."),
    "upload_timeout": ErrorSpec(408, "Receiving the request body timed out."),
    "conflict": ErrorSpec(409, "The resource has changed since it was read."),
    "no_overlap": ErrorSpec(409, "The two series show no common part of the body."),
    "no_pacs": ErrorSpec(409, "No PACS is configured."),
    "not_located": ErrorSpec(409, "The series is not located, so it has no parts."),
    "only_copy": ErrorSpec(
        409, "The PACS is not known to have these images, so deletion needs `force=true`."
    ),
    "expired": ErrorSpec(410, "The upload's pixel data has expired."),
    "too_large": ErrorSpec(413, "A request, image, series or search exceeds its size limit."),
    "too_many_instances": ErrorSpec(413, "There are more instances or files than the limit."),
    "unsupported_media_type": ErrorSpec(415, "The endpoint does not support this Content-Type."),
    "bad_landmarks": ErrorSpec(422, "The landmark positions are anatomically impossible."),
    "bad_margin": ErrorSpec(422, "The margin is negative or not finite."),
    "bad_stack": ErrorSpec(422, "A series' stored histograms are damaged."),
    "bad_tar": ErrorSpec(422, "The tar archive is damaged, or a member's path points outside it."),
    "bad_views": ErrorSpec(422, "A series' stored preview is damaged."),
    "bad_zip": ErrorSpec(422, "The zip is damaged or encrypted."),
    "cannot_teach": ErrorSpec(
        422, "The series cannot be a prototype: it is not corrected, or shows no patient."
    ),
    "damaged": ErrorSpec(422, "A file is damaged."),
    "invalid_request": ErrorSpec(422, "A parameter or the JSON body is not valid."),
    "invalid_uid": ErrorSpec(422, "An instance has a malformed UID."),
    "landmarks_crossed": ErrorSpec(422, "A part's top would lie below its bottom."),
    "no_landmarks": ErrorSpec(422, "A prototype needs a patient and a landmark."),
    "no_prototypes": ErrorSpec(422, "The site has no usable prototype."),
    "no_series": ErrorSpec(422, "The input contains no series."),
    "not_correctable": ErrorSpec(422, "A correction needs a CT or MR volume and a landmark."),
    "not_corrected": ErrorSpec(422, "Only a corrected series can be a prototype."),
    "not_dicom": ErrorSpec(422, "The file is not a DICOM instance."),
    "other_vocabulary": ErrorSpec(
        422, "The series' histograms were computed with another bank's vocabulary."
    ),
    "out_of_memory": ErrorSpec(422, "The worker has too little memory for the job."),
    "timed_out": ErrorSpec(422, "Every attempt at the job timed out."),
    "unknown_landmark": ErrorSpec(422, "There is no such landmark."),
    "unknown_part": ErrorSpec(422, "There is no such part."),
    "unreadable": ErrorSpec(422, "No slice of the series can be read."),
    "unsafe_zip": ErrorSpec(422, "A zip member's path points outside the archive."),
    "unsupported": ErrorSpec(422, "The series is not a CT volume."),
    "worker_lost": ErrorSpec(422, "The worker crashed or hung on every attempt."),
    "wrong_study": ErrorSpec(422, "The instance does not belong to the study in the URL."),
    "queue_full": ErrorSpec(429, "Too many jobs are waiting. `Retry-After` says when to try again."),
    "internal_error": ErrorSpec(500, "A bug in bodyrange. The log has the traceback."),
    "pacs_error": ErrorSpec(502, "The PACS reported a failure, or its response is malformed."),
    "pacs_not_found": ErrorSpec(502, "The PACS does not have the requested resource."),
    "pacs_refused": ErrorSpec(502, "The PACS rejected the request."),
    "pacs_unavailable": ErrorSpec(502, "The PACS cannot be reached."),
    "database_unavailable": ErrorSpec(503, "The database is unreachable."),
    "indexing": ErrorSpec(503, "After an upgrade, the earlier labels are still being indexed for search."),
    "issuer_unavailable": ErrorSpec(503, "The OpenID Connect provider is unreachable or misconfigured."),
    "not_ready": ErrorSpec(503, "No worker is ready yet."),
    "redis_unavailable": ErrorSpec(503, "Redis is unreachable. Jobs stay queued until it returns."),
    "pacs_timeout": ErrorSpec(504, "The request to the PACS timed out."),
    "disk_full": ErrorSpec(507, "The service's disk is nearly full."),
    "already_serving": ErrorSpec(None, "Another service is running on this data directory."),
    "bad_backup": ErrorSpec(None, "The file is not a backup, or it is damaged."),
    "bad_bank": ErrorSpec(None, "The bank's file is damaged or of another format."),
    "bad_dates": ErrorSpec(None, "The first date is later than the last."),
    "bad_labels": ErrorSpec(None, "The labels file cannot be trained on."),
    "bad_mask": ErrorSpec(
        None, "A mask or prediction is unreadable, or its geometry contradicts its scan's."
    ),
    "bad_recipe": ErrorSpec(None, "There is no such descriptor or vocabulary."),
    "bad_routes": ErrorSpec(None, "The routes file has an error. The message gives the line."),
    "bad_setting": ErrorSpec(None, "A setting is not valid."),
    "bad_table": ErrorSpec(None, "The output file to resume is not a table of labels or a manifest."),
    "bad_token_entry": ErrorSpec(None, "A token is not written `name:scopes:secret`."),
    "bad_locator": ErrorSpec(None, "The installed locator's file is damaged or of another format."),
    "bad_wrist_detector": ErrorSpec(None, "The detector's file is damaged or of another format."),
    "cannot_listen": ErrorSpec(None, "The port is in use or not permitted."),
    "folder_in_use": ErrorSpec(None, "The directory has other files under the demo's file names."),
    "newer_database": ErrorSpec(None, "The database is from a newer release."),
    "no_redis": ErrorSpec(None, "Redis is required and was not found."),
    "no_such_row": ErrorSpec(None, "No row of the paper's tables has that name."),
    "out_is_input": ErrorSpec(None, "A copy would overwrite an input."),
    "restore_refused": ErrorSpec(None, "The data directory or the database is in use, or already has data."),
    "several_series": ErrorSpec(None, "The input has several series where one is required."),
    "token_exists": ErrorSpec(None, "A token with that name exists."),
    "token_not_found": ErrorSpec(None, "The tokens file has no token with that name."),
    "tokens_required": ErrorSpec(
        None, "The service would listen on a non-loopback address without API tokens."
    ),
    "wrong_label": ErrorSpec(None, "The label that was passed to `crop` belongs to another scan."),
    "wrong_data_dir": ErrorSpec(
        None, "The data directory and the database belong to different installations."
    ),
}
"""docs/reference/errors.md is generated from this table."""


class BodyrangeError(Exception):
    """A failure that a user can act on: a stable ``code``, and a ``message`` with the cause and the remedy.

    The command line prints the message, a job records it, and the HTTP API returns it as a problem document.

    As ``OSError`` does with ``errno``, the constructor returns the subclass that is registered for ``code``:
    ``raise BodyrangeError("pacs_refused", ...)`` is caught by ``except PacsRefusedError``. To handle a code
    specially, add a subclass below instead of comparing ``code``.
    """

    _subclass_by_code: ClassVar[dict[str, type[Any]]] = {}

    def __init_subclass__(cls, codes: tuple[str, ...] = ()) -> None:
        super().__init_subclass__()
        BodyrangeError._subclass_by_code.update(dict.fromkeys(codes, cls))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is BodyrangeError:
            return super().__new__(cls._subclass_by_code.get(args[0] if args else kwargs["code"], cls))
        return super().__new__(cls)

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class PacsError(BodyrangeError):
    """A request to the PACS, or to another destination, failed."""


class PacsNotFoundError(PacsError, codes=("pacs_not_found",)):
    """The peer does not have the requested resource."""


class PacsRefusedError(PacsError, codes=("pacs_refused",)):
    """The peer rejected the request. Retrying the same request will not help."""


class PacsOutageError(PacsError):
    """The peer failed in a way that may be temporary, so the request can be retried."""


class PacsResponseError(PacsOutageError, codes=("pacs_error",)):
    """The peer reported a failure, or sent a malformed response."""


class PacsUnavailableError(PacsOutageError, codes=("pacs_unavailable",)):
    """The connection to the peer failed or was lost."""


class PacsTimeoutError(PacsOutageError, codes=("pacs_timeout",)):
    """The peer did not respond within the timeout."""


class NoInstancesError(
    BodyrangeError, codes=("study_not_found", "series_not_found", "part_not_found", "expired")
):
    """The requested study, series or part has no instances to retrieve."""


class BadQueryError(BodyrangeError, codes=("bad_query",)):
    """A search parameter is malformed. The message may quote patient data, so do not log it."""


class DamagedFileError(BodyrangeError, codes=("damaged",)):
    """A file is truncated or corrupt."""


class NotDicomError(BodyrangeError, codes=("not_dicom",)):
    """A file is not a DICOM instance."""


class BadMaskError(BodyrangeError, codes=("bad_mask",)):
    """A mask is unreadable, or its geometry contradicts its scan's."""


class NotAcceptableError(BodyrangeError, codes=("not_acceptable",)):
    """An instance cannot be encoded in the requested media type or transfer syntax."""


class UnreadableSeriesError(BodyrangeError, codes=("unreadable",)):
    """No slice of a series can be decoded."""


class UnsupportedSeriesError(BodyrangeError, codes=("unsupported",)):
    """A series is not a volume that can be labelled."""


class LimitExceededError(BodyrangeError, codes=("too_many_instances",)):
    """An input exceeds one of the configured limits."""


class TooLargeError(LimitExceededError, codes=("too_large",)):
    """An input exceeds a size limit."""


class DiskFullError(BodyrangeError, codes=("disk_full",)):
    """Writing would leave less free disk space than the configured minimum."""


class QueueFullError(BodyrangeError, codes=("queue_full",)):
    """The job queue is at its configured capacity."""


class DatabaseUnavailableError(BodyrangeError, codes=("database_unavailable",)):
    """The database is unreachable."""


def describe_validation_error(
    error: ValidationError, model: type[BaseModel], noun: str = "key"
) -> tuple[str | None, str]:
    """Describe the most informative problem in ``error`` in one message.

    Args:
        error: The error that validating ``model`` raised.
        model: Its fields are listed if a top-level key is unknown.
        noun: What the message calls a key, such as ``"filter"``.

    Returns:
        The offending top-level key, or None if the input has none to point at, and the message.
    """
    # A misspelt key is reported as both unknown and missing; "unknown" is more informative.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    location = [str(item) for item in details["loc"]]
    if location and isinstance(details["loc"][-1], int) and not isinstance(details["input"], dict):
        location.pop()  # A single value may have been wrapped in a list.
    name, key = ".".join(location), location[0] if location else None
    if details["type"] == "extra_forbidden":
        choices = f" Use {', '.join(model.model_fields)}." if len(location) == 1 else ""
        return key, f"There is no {noun} {name}.{choices}"
    if details["type"] == "missing":
        return None, f"The {noun} {name} is missing."
    subject = f"The {noun} {name}" if name else "The input"
    cause = details["ctx"]["error"] if details["type"] == "value_error" else details["msg"]
    return key, f"{subject} is not valid: {cause}."
