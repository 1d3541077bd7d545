"""The 3-D locator: a network in which every voxel votes for its own position in the body."""
