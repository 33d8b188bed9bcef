"""The same as `sample-forge eval`."""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["eval", *sys.argv[1:]]))
