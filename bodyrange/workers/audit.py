"""Background work on the audit trail: its retention, and its export to syslog."""

import fcntl
import json
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import create_ssl_context
from bodyrange.store.context import AppContext
from bodyrange.store.tables import UNFINISHED_STATES, AuditEntry, Job, SyslogCursor

SYSLOG_INTERVAL_S = 1.0
_BATCH_SIZE = 2000
_TIMEOUT_S = 10
_PRIORITY = 10 * 8 + 5
"""Facility authpriv and severity notice, as PS3.15 A.7 recommends for audit messages."""


def delete_expired_audit_entries(context: AppContext) -> None:
    """Delete the entries that are older than ``audit_retention_s``, except any that syslog still lacks."""
    settings = context.settings
    assert settings.audit_retention_s
    cutoff = time.time() - settings.audit_retention_s
    with context.database.read_session() as session:
        # An unfinished job reads the trail to learn whether its series was deleted meanwhile.
        oldest_job_at = session.scalar(
            select(func.min(Job.created_at)).where(Job.state.in_(UNFINISHED_STATES))
        )
        # The newest entry stays, because SQLite would reuse the IDs of an empty table.
        max_id = _get_latest_id(session) - 1
        if settings.audit_syslog_url:
            max_id = min(max_id, _get_cursor(session, settings.audit_syslog_url))
    expired_ids = select(AuditEntry.id).where(
        AuditEntry.at < min(cutoff, oldest_job_at or cutoff), AuditEntry.id <= max_id
    )
    statement = delete(AuditEntry).where(AuditEntry.id.in_(expired_ids.limit(_BATCH_SIZE)))
    while True:
        with context.database.write_session("audit") as session:
            if session.connection().execute(statement).rowcount < _BATCH_SIZE:
                return


def export_audit_entries(context: AppContext) -> None:
    """Send the entries that the server at ``audit_syslog_url`` lacks, unless another process is doing so."""
    database, url = context.database, context.settings.audit_syslog_url
    assert url
    with (context.settings.data_dir / "syslog.lock").open("a") as lock_file, suppress(BlockingIOError):
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with database.read_session() as session:
            if _get_latest_id(session) <= (cursor := _get_cursor(session, url)):
                return
        # The global lock waits for all writers, so that no entry with a lower ID can still be committed.
        with database.write_session(durable=False) as session:
            latest_id = _get_latest_id(session)
        while True:
            query = select(AuditEntry).where(AuditEntry.id > cursor, AuditEntry.id <= latest_id)
            with database.read_session() as session:
                entries = session.scalars(query.order_by(AuditEntry.id).limit(_BATCH_SIZE)).all()
            if not entries:
                return
            try:
                _send_messages(context, url, [_format_message(entry) for entry in entries])
            except OSError as error:
                message = (
                    f"Cannot send the audit trail to {url}: {error}. It is sent when the server returns."
                )
                raise BodyrangeError("bad_setting", message) from None
            with database.write_session("audit", durable=False) as session:
                session.merge(SyslogCursor(url=url, audit_id=(cursor := entries[-1].id)))


def _get_latest_id(session: Session) -> int:
    return session.scalar(select(func.max(AuditEntry.id))) or 0


def _get_cursor(session: Session, url: str) -> int:
    return session.scalar(select(SyslogCursor.audit_id).filter_by(url=url)) or 0


def _format_message(entry: AuditEntry) -> bytes:
    """Format ``entry`` as an RFC 5424 message whose text is JSON."""
    timestamp = datetime.fromtimestamp(entry.at, UTC).isoformat()
    fields = {"id": entry.id, "at": timestamp, "who": entry.principal, "address": entry.address}
    fields |= {"action": entry.action, "series_uid": entry.series_uid, "detail": entry.detail}
    return (
        f"<{_PRIORITY}>1 {timestamp} {socket.gethostname()} bodyrange - audit - {json.dumps(fields)}".encode()
    )


def _send_messages(context: AppContext, url: str, messages: Sequence[bytes]) -> None:
    """Send ``messages`` as datagrams (RFC 5426), or on a stream with octet counting (RFC 5425, 6587)."""
    parts = urlsplit(url)
    host, port = parts.hostname, parts.port or 0
    with ExitStack() as stack:
        if parts.scheme == "udp":
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))  # IPv4 first.
            connection = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            for message in messages:
                connection.sendto(message, address)
            return
        connection = stack.enter_context(socket.create_connection((host, port), _TIMEOUT_S))
        if parts.scheme == "tls":
            tls_context = create_ssl_context(ca_file=context.settings.audit_syslog_ca_file)
            connection = stack.enter_context(tls_context.wrap_socket(connection, server_hostname=host))
        connection.sendall(b"".join(b"%d %b" % (len(message), message) for message in messages))
        # Closing with unread data, such as TLS session tickets, would reset the connection and drop messages.
        connection.shutdown(socket.SHUT_WR)
        with suppress(TimeoutError):
            while connection.recv(4096):
                pass
