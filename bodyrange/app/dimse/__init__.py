"""The DICOM listener: Verification, Storage, Storage Commitment and Query/Retrieve SCP."""
