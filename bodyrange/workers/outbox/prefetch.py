"""Routes with ``send = "priors"``: the search for a series' priors, and the queueing of their deliveries.

The search queries the PACS and may wait for labels, so it is a delivery of its own, to a built-in
destination. That gives it leases, retries and threads that no other route waits for.
"""

import time

from sqlalchemy.orm import Session

from bodyrange.archive.retrieval.label_resolution import LabelsPendingError
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.routes_file import RoutesFile, RoutingConfig
from bodyrange.archive.routing_rules import SEND_PRIORS, Route
from bodyrange.archive.studies import find_priors
from bodyrange.errors import BodyrangeError
from bodyrange.labels.studies import Prior
from bodyrange.store import outbox
from bodyrange.store.context import AppContext
from bodyrange.store.tables import Delivery
from bodyrange.workers.outbox.dispatcher import DeliveryClaim, get_leased_delivery, schedule_retry
from bodyrange.workers.outbox.routing import RoutingCandidate

_LABEL_WAIT_S = 10.0
"""How long one attempt waits for the labels of candidates before the search is repeated."""


class PriorPrefetcher:
    """Processes the deliveries to ``PRIOR_SEARCH_DESTINATION``."""

    def __init__(
        self, context: AppContext, retrieval_service: RetrievalService, routes_file: RoutesFile
    ) -> None:
        self._database, self._queue, self._settings = context.database, context.queue, context.settings
        self._retrieval_service, self._routes_file = retrieval_service, routes_file

    def process_delivery(self, claim: DeliveryClaim) -> bool:
        """Search for the priors of the claimed series, and queue the best. Returns False if the search failed."""
        try:
            result = find_priors(self._retrieval_service.copy_nonblocking(), claim.series_uid)
            error = " ".join(result.warnings) if result.has_pacs_error else None
        except LabelsPendingError as pending:
            deadline = time.monotonic() + _LABEL_WAIT_S
            for job_id in pending.job_ids:
                self._queue.wait(job_id, deadline - time.monotonic())
            return True
        except BodyrangeError as search_error:
            error = search_error.message
        config = self._routes_file.config
        with self._database.write_session() as session:
            if (search := get_leased_delivery(session, claim)) is None or search.due_at is None:
                return True
            if (route := config.routes.get(search.route)) is None or route.send != SEND_PRIORS:
                outbox.abandon_delivery(session, search)
            elif error:
                schedule_retry(search, error, self._settings.retry_s)
            else:
                self._enqueue_priors(session, config, route, search, result.series)
                search.due_at, search.failures, search.error = None, 0, " ".join(result.warnings) or None
        return error is None

    def _enqueue_priors(
        self, session: Session, config: RoutingConfig, route: Route, search: Delivery, priors: list[Prior]
    ) -> None:
        """Queue the first ``route.max_priors`` available ``priors``, except those that the route has sent."""
        prior_count = 0
        for prior in filter(route.accepts_prior, priors):
            candidate = RoutingCandidate(session, str(prior.series_uid), self._settings)
            if (selection := candidate.select_complete_series()) is None:
                continue
            names = outbox.list_unsent_destinations(session, candidate.series_uid, route.name, route.to)
            candidate.enqueue_instances(
                config, route, selection, names, trigger_study_uid=search.study_uid, run_id=search.run_id
            )
            if (prior_count := prior_count + 1) == route.max_priors:
                return
