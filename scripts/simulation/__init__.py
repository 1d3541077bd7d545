"""End-to-end simulation of the gateway, with many sender behaviours and a PACS that injects faults."""
