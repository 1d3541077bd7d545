# Prometheus alert rules for a scrape job named bodyrange. See docs/guides/monitoring.md.
groups:
  - name: bodyrange
    rules:
      - alert: BodyrangeDown
        expr: up{job="bodyrange"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The API at {{ $labels.instance }} cannot be scraped. It or its database is down, or the token has expired."

      - alert: BodyrangePacsUnreachable
        expr: bodyrange_pacs_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The PACS at {{ $labels.url }} does not answer. GET /v1/status gives the error."

      - alert: BodyrangeRedisUnreachable
        expr: bodyrange_redis_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Redis does not answer, so no job starts."

      - alert: BodyrangeNoWorkers
        expr: bodyrange_workers == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker is ready, so no job starts."

      - alert: BodyrangeDeliveryDelayed
        expr: bodyrange_destination_age_seconds > 1800
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A series has waited over 30 minutes for {{ $labels.destination }}. GET /v1/outbox gives the error."

      - alert: BodyrangeDeliveryRefused
        expr: bodyrange_outbox_refused_series > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A destination refuses instances. GET /v1/outbox lists them."

      - alert: BodyrangeQueueDelayed
        expr: bodyrange_queue_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job has waited over 15 minutes."

      - alert: BodyrangeDiskLow
        expr: bodyrange_disk_free_bytes < 5 * bodyrange_disk_min_free_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Free space is below five times BODYRANGE_MIN_FREE_BYTES, at which intake stops."

      - alert: BodyrangeUidClash
        expr: bodyrange_held_instances{kind="clash"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Two patients share a UID. GET /v1/clashes lists the series."

      - alert: BodyrangeAssociationRejected
        expr: time() - bodyrange_last_rejected_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "An association from {{ $labels.sender }} was rejected. GET /v1/status gives the reason."

      - alert: BodyrangeInstanceRefused
        expr: time() - bodyrange_last_refused_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "An instance from {{ $labels.sender }} was refused. GET /v1/status gives the reason."

      # The upper bound ends the alert for a sender that has been retired.
      - alert: BodyrangeSenderIdle
        expr: time() - bodyrange_last_received_timestamp_seconds > 3 * 86400 < 10 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sender }} has sent no image for three days."

      - alert: BodyrangeServerErrors
        expr: increase(bodyrange_http_errors_total{status=~"5.."}[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Over five requests got status {{ $labels.status }} in 15 minutes."

      - alert: BodyrangeAuthenticationFailures
        expr: increase(bodyrange_http_errors_total{status="401"}[15m]) > 100
        labels: {severity: warning}
        annotations:
          summary: "Over 100 requests had no valid token in 15 minutes. The audit trail has the addresses."

      - alert: BodyrangeCertificateExpiring
        expr: bodyrange_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate in {{ $labels.setting }} expires within 30 days."
