"""Entry points: the HTTP API, DICOMweb, the DIMSE server, the web page and the command line."""
