"""A package, so that package-scoped fixtures share one service and one browser among these tests."""
