import sys

from longstride.cli.main import main

sys.exit(main())
