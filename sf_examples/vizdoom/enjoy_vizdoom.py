"""The same as `sample-forge enjoy`."""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["enjoy", *sys.argv[1:]]))
