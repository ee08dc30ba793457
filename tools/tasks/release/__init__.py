"""`tools/run release`: each package is versioned, checked and tagged alone."""
