"""``python -m bodyrange``, by which the service starts its own child processes."""

from bodyrange.app.cli import main

main()
