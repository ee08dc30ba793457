"""`python -m graph_logger`."""

import sys

from graph_logger.cli import main

if __name__ == "__main__":
    sys.exit(main())
