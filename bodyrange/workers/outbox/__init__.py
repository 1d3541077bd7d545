"""Delivery of series and labels, with unlimited retries, to the PACS, route destinations and the webhook."""
