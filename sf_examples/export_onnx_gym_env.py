"""The same as `sample-forge export`."""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["export", *sys.argv[1:]]))
