"""Training of the 3-D locator on CT, on MR synthesized from it, and on real MR."""
