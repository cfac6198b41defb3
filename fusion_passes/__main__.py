"""`python -m fusion_passes` is the `fusion-passes` command."""

import sys

from fusion_passes.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
