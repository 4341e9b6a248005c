import sys

from gymdeck.cli import main

sys.exit(main())
