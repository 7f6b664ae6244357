"""Runs the command line as `python -m longstride`, which is how services are started."""

import sys

from longstride.cli.main import main

sys.exit(main())
