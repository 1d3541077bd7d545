"""The entry point of a worker process, which ``WorkerLauncher`` starts.

The arguments are the worker's name and the descriptor of the compilation lock file. Kernels are
compiled before the remaining imports, so that compilation starts early.
"""

import sys

from bodyrange.workers.runtime import configure_logging, disable_gc_then_freeze


def main(name: str, compile_lock_fd: str) -> None:
    with disable_gc_then_freeze():
        from bodyrange.models.localization.bank import Bank
        from bodyrange.settings import load_settings
        from bodyrange.workers.warmup import warm_up_kernels

    settings = load_settings()
    assert settings.redis_url
    configure_logging(settings.log_level, settings.log_format)
    warm_up_kernels(Bank.load_default(), int(compile_lock_fd))
    with disable_gc_then_freeze():
        from bodyrange.store.context import open_context
        from bodyrange.workers.labelling_job import JobRunner
        from bodyrange.workers.queue.broker import consume_jobs

    with open_context(settings) as context:
        runner = JobRunner(name, context)
        with runner.send_heartbeats():
            consume_jobs(runner, context.queue.watchers, settings.redis_url.get_secret_value())


if __name__ == "__main__":
    main(*sys.argv[1:])
