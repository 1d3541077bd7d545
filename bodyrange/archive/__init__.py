"""Domain logic of the archive: ingest, label publishing, search, retrieval, the site bank and retention."""
