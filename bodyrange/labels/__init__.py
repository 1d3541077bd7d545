"""The label schema, the labelling pipeline, and operations on labels.

The operations are frame selection, search filters, correction, DICOM tag enrichment, cropping, export and previews.
"""
