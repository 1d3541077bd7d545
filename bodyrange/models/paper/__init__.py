"""The body-region paper's own matching (section 5) and its evaluation protocol (section 6)."""
