"""The REST endpoints, one module per resource group. DICOMweb is in the sibling package ``dicomweb``."""
