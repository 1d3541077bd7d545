"""Dispatch of queued jobs to workers: through Redis and RQ, or on threads of the API process."""
