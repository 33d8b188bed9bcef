"""Train a Doom agent: python -m sf_examples.train_vizdoom --env=doom_health_gathering_supreme"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["train", *sys.argv[1:]]))
