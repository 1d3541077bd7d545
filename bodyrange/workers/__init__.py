"""Background work: the job queue, labelling jobs, the outbox, backfill and relabelling."""
