"""The Space's entry point. The same as `gymdeck ui`."""

import sys

from gymdeck.cli import main

if __name__ == "__main__":
    sys.exit(main(["ui", *sys.argv[1:]]))
