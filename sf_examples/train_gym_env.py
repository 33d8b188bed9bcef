"""Train an agent for any Gymnasium env: python -m sf_examples.train_gym_env --env=CartPole-v1"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["train", *sys.argv[1:]]))
