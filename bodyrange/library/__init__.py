"""The public Python API, and the batch labelling that it shares with the command line."""
