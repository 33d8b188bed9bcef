"""The same as `sample-forge train`."""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["train", *sys.argv[1:]]))
