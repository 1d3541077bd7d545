"""The DIMSE protocol (PS3.7, PS3.8) and its service class users (SCUs).

``association`` and ``negotiation`` are the protocol layer, which the listener in ``app.dimse`` also
uses. ``client`` combines ``find_scu``, ``retrieve_scu`` and ``pool`` into a PACS client.
"""
