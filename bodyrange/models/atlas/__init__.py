"""The stage after the rigid match, which analyses the voxels: organs, vertebrae and contrast phase."""
