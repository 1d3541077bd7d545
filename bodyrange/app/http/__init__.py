"""The HTTP server: the REST API, DICOMweb and the web page. ``application.create_app`` assembles them."""
