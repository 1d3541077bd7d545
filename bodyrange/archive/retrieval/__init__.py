"""Query and retrieval over the local store and the PACS, of complete series or of one part.

``service.RetrievalService`` is the entry point. It locates a series' instances (``sources``), obtains
the label (``label_resolution``) and returns a ``SeriesView`` (``series_view``), which streams enriched
instances in the negotiated format (``encoding``). ``federated_query`` answers QIDO-RS and C-FIND, using
``local_query`` for the local store.
"""
