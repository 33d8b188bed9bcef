"""The same as `sample-forge train --envpool`."""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["train", "--envpool=True", *sys.argv[1:]]))
