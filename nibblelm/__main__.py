"""`python -m nibblelm`, the same as the `nibblelm` command."""

import sys

from nibblelm.cli import main

sys.exit(main())
