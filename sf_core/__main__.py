import sys

from sf_core.cli import main

sys.exit(main())
