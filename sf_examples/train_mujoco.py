"""Train a MuJoCo agent: python -m sf_examples.train_mujoco --env=mujoco_ant"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["train", *sys.argv[1:]]))
