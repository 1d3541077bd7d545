"""Training of a prototype bank from labelled scans."""
