"""Parallel labelling of all series under a set of paths, in constant memory."""

import operator
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Self

lazy import loky

from bodyrange.concurrency import MAX_THREADS, count_cores
from bodyrange.errors import BodyrangeError
from bodyrange.io import DiscoveryResult, InputFile, Series, SkippedFile
from bodyrange.io.discovery import SeriesScanner
from bodyrange.labels.export import list_series_files
from bodyrange.labels.frame_of_reference import (
    FrameMember,
    compute_dependent_span,
    get_frame_uid,
    locate_by_frame,
)
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.schema import Label, LabellingResult, Method
from bodyrange.modalities import Modality
from bodyrange.models.localization.bank import Bank
lazy from bodyrange.labels.preview import PreviewViews, render_preview
lazy from bodyrange.models.wrists import WristDetector

MIN_ITEMS_FOR_PROCESSES = 32
"""From this many items, a process pool outweighs its start-up time of about a second."""
_TASKS_PER_WORKER = 3
"""Tasks in flight per worker, so that one slow scan does not leave the other workers idle."""
_WORKER_IDLE_TIMEOUT_S = 60
"""Idle worker processes exit after this, so they do not outlive a killed parent."""
_SINGLE_THREAD_ENV = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class BatchResult:
    """The result for one series of a batch."""

    label: Label
    error: str | None = None
    """Why the series is unreadable. The label is then ``unsupported``, with this as its reason."""
    preview_png: bytes | None = None


@dataclass(frozen=True)
class Labeller:
    """Labelling options. Models are referenced by path, so an instance can be sent to another process."""

    bank_path: Path | None = None
    method: Method = "default"
    wrists: bool = False
    wrist_detector_path: Path | None = None
    render_previews: bool = False
    threads: int | None = None
    modality: Modality | None = None
    """The modality of volume files and arrays, which state none."""

    def load_models(self) -> tuple[Bank, WristDetector | None]:
        """Return the bank and the wrist detector, cached per process until their files change."""
        bank = (
            _load_bank(self.bank_path, self.bank_path.stat().st_mtime_ns)
            if self.bank_path
            else Bank.load_default()
        )
        if not self.wrist_detector_path:
            return bank, None
        return bank, _load_detector(self.wrist_detector_path, self.wrist_detector_path.stat().st_mtime_ns)

    def label_series(self, series: Series) -> LabellingResult:
        """Label ``series``. Raises ``BodyrangeError`` if it cannot be read."""
        bank, detector = self.load_models()
        wrists = self.wrists or detector is not None
        return label_series(
            series.with_modality(self.modality),
            bank,
            method=self.method,
            wrists=wrists,
            wrist_detector=detector,
            threads=self.threads,
        )

    def try_label_series(self, series: Series) -> BatchResult:
        """Label ``series``. An unreadable one gets an ``unsupported`` label, so a batch loses no row."""
        try:
            result = self.label_series(series)
        except BodyrangeError as error:
            unreadable = replace(
                series.with_modality(self.modality), unsupported_reason=error.message, mr_stacks=()
            )
            return BatchResult(replace(self, modality=None).label_series(unreadable).label, error.message)
        views = PreviewViews.from_result(result) if self.render_previews else None
        return BatchResult(result.label, preview_png=render_preview(views, result.label) if views else None)


def _skip_series(labeller: Labeller) -> None:
    return None


@lru_cache(maxsize=2)
def _load_bank(path: Path, mtime_ns: int) -> Bank:
    return Bank.load(path)


@lru_cache(maxsize=2)
def _load_detector(path: Path, mtime_ns: int) -> WristDetector:
    return WristDetector.load(path)


class AdaptiveExecutor:
    """Maps a function over items: in threads for a small batch, in processes for a large one.

    ``jobs`` is the number of workers; None means all cores. Exiting the context kills any processes.
    """

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs, self._worker_count = jobs, jobs or count_cores()
        self._process_pool: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process_pool:
            self._process_pool.shutdown(kill_workers=True)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], item_count: int
    ) -> Iterator[Result]:
        """Yield ``function(item)`` for each of ``items``, in order, with bounded read-ahead.

        Args:
            function: Must be picklable, like the items and the results.
            items: Consumed lazily.
            item_count: The approximate number of items, which selects threads or processes.
        """
        if self._worker_count == 1:
            yield from map(function, items)
        elif item_count < MIN_ITEMS_FOR_PROCESSES:
            max_workers = min(self._worker_count, MAX_THREADS)
            with ThreadPoolExecutor(max_workers) as pool:
                yield from pool.map(function, items, buffersize=_TASKS_PER_WORKER * max_workers - 1)
        else:
            try:
                # loky overrides map() with a version that lacks buffersize.
                buffersize = _TASKS_PER_WORKER * self._worker_count - 1
                yield from Executor.map(self._get_process_pool(), function, items, buffersize=buffersize)
            except BrokenExecutor as error:
                raise BodyrangeError(
                    "worker_lost", "A worker process died, possibly out of memory. Run again with fewer jobs."
                ) from error

    def map_gil_bound[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Like ``map`` for an unknown number of items and a ``function`` that threads cannot speed up."""
        items = iter(items)
        first_items = list(islice(items, MIN_ITEMS_FOR_PROCESSES))
        if len(first_items) < MIN_ITEMS_FOR_PROCESSES:
            return map(function, first_items)
        return self.map(function, chain(first_items, items), MIN_ITEMS_FOR_PROCESSES)

    def _get_process_pool(self) -> Any:
        """Return the pool, started on first use. With loky, callers need no ``__main__`` guard."""
        self._process_pool = self._process_pool or loky.ProcessPoolExecutor(
            self._jobs or loky.cpu_count(),  # loky respects a container's CPU quota.
            timeout=_WORKER_IDLE_TIMEOUT_S,
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),
            env=_SINGLE_THREAD_ENV,
        )
        return self._process_pool


class LabellingBatch:
    """The series under some paths, and their labels. Entering the context reads every header.

    Args:
        paths: The files, directories and archives to search.
        labeller: The labelling options.
        jobs: The number of CPU cores to use, or None for all.
    """

    def __init__(self, paths: Sequence[Path], labeller: Labeller, jobs: int | None = None) -> None:
        self._paths, self._labeller, self._jobs = paths, labeller, jobs
        self.skipped: list[SkippedFile] = []
        """The files that contributed to no label. Complete once ``iter_results`` is exhausted."""
        self.series_count = 0
        self._reported_files: set[str] = set()

    def __enter__(self) -> Self:
        self._labeller.load_models()  # Fail early on an invalid model file.
        with ExitStack() as stack:
            self._executor = stack.enter_context(AdaptiveExecutor(self._jobs))
            self._scanner = stack.enter_context(SeriesScanner(self._paths, self._executor.map_gil_bound))
            self._exit_stack = stack.pop_all()
        self.skipped += self._scanner.skipped
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def __len__(self) -> int:
        """Return the approximate number of series."""
        return len(self._scanner)

    def count_matching(self, predicate: Callable[[Series], bool]) -> int:
        """Count the CT series that satisfy ``predicate``, stopping at 2."""
        all_series = (series for discovery in self._scanner for series in discovery.series)
        matching_series = (
            series for series in all_series if predicate(series) and not series.unsupported_reason
        )
        return len(list(islice(matching_series, 2)))

    def iter_files(self) -> Iterator[InputFile]:
        """Iterate over the files of every series."""
        return (
            file
            for discovery in self._scanner
            for series in discovery.series
            for file in list_series_files(series)
        )

    def iter_results(
        self, predicate: Callable[[Series], bool] = lambda series: True
    ) -> Iterator[tuple[Series, BatchResult]]:
        """Label the series that satisfy ``predicate``, and yield each with its result, in file order.

        A series that may be located by its frame of reference is yielded together with the others of that frame.

        Raises:
            BodyrangeError: If the paths contain no series.
        """

        def get_shared_uid(series: Series) -> str | None:
            uid = get_frame_uid(series) if self._scanner.shared_frame_uids else None
            return uid if uid in self._scanner.shared_frame_uids else None

        def make_task(series: Series) -> Callable[[Labeller], BatchResult | None] | None:
            if predicate(series):
                return partial(Labeller.try_label_series, series=series)
            return _skip_series if get_shared_uid(series) else None

        for uid, group in groupby(self.map_series(make_task), lambda item: get_shared_uid(item[0])):
            results = self._locate_dependents(group) if uid else group  # noqa: B031 (only one branch runs)
            yield from ((series, result) for series, result in results if result)

    def _locate_dependents(
        self, results: Iterable[tuple[Series, BatchResult | None]]
    ) -> Iterator[tuple[Series, BatchResult | None]]:
        """Locate the dependent series of one frame of reference, also by skipped series, whose result is None."""
        group = list(results)
        if not any(result and compute_dependent_span(series, result.label) for series, result in group):
            yield from group
            return
        members = [
            FrameMember.from_series(series, (result or self._labeller.try_label_series(series)).label)
            for series, result in group
        ]
        for (series, result), member in zip(group, members, strict=True):
            yield series, replace(result, label=locate_by_frame(member, members)) if result else None

    def map_series[Result](
        self, make_task: Callable[[Series], Callable[[Labeller], Result] | None]
    ) -> Iterator[tuple[Series, Result]]:
        """Run a task for each series in parallel, and yield the series with its result, in file order.

        Args:
            make_task: Called for every series in order. It returns a picklable function that a worker
                calls with the labeller, or None to skip the series.

        Raises:
            BodyrangeError: If the paths contain no series.
        """
        self.skipped, self.series_count = list(self._scanner.skipped), 0
        pending_series: deque[Series] = deque()
        # Parallelize across series if there are several, otherwise across the slices of the only one.
        labeller = replace(self._labeller, threads=1 if len(self) > 1 else self._jobs)

        def iter_tasks() -> Iterator[Callable[[], Result]]:
            for series in self._iter_series():
                if task := make_task(series):
                    pending_series.append(series)
                    yield partial(task, labeller)

        for result in self._executor.map(operator.call, iter_tasks(), len(self)):
            yield pending_series.popleft(), result
        if not self.series_count:
            DiscoveryResult([], self.skipped).require_series()

    def list_failures(self) -> list[SkippedFile]:
        """Return the unreadable files, except damaged ones that a label's warnings already report."""
        failed = (entry for entry in self.skipped if entry.is_failure)
        return [
            entry for entry in failed if not (entry.code == "damaged" and entry.file in self._reported_files)
        ]

    def _iter_series(self) -> Iterator[Series]:
        for discovery in self._scanner:
            self.skipped += discovery.skipped
            for series in discovery.series:
                self.series_count += 1
                self._reported_files.update(series.damage)
                yield series
