"""HTTPS with client certificates from a private CA."""

import httpx
import pytest

from bodyrange.pacs.connection import create_ssl_context
from tests.fixtures.service import wait_until


def test_ca_without_key_usage_is_accepted_and_rejection_is_logged(make_service, private_ca, certificate):
    trusted, untrusted = (create_ssl_context(ca_file=private_ca.ca_file) for _ in range(2))
    trusted.load_cert_chain(private_ca.cert_file, private_ca.key_file)
    untrusted.load_cert_chain(certificate)
    service = make_service(
        queue="threads",
        workers=0,
        tls_cert_file=private_ca.cert_file,
        tls_key_file=private_ca.key_file,
        tls_client_ca_file=private_ca.ca_file,
    )
    url = service.url.replace("http", "https")
    service.http = httpx.Client(base_url=url, verify=trusted, timeout=100, trust_env=False)
    with service:
        assert service.http.get("/healthz").is_success
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/healthz", verify=untrusted, trust_env=False)
        wait_until(lambda: "self-signed certificate" in service.read_log(), "the reason in the log")
