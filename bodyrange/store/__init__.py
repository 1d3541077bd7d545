"""Persistent state: the SQL database, which is the source of truth, and the file spool."""
