"""Train an Atari agent: python -m sf_examples.train_atari --env=atari_pong"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["train", *sys.argv[1:]]))
