"""Watch, record or publish a MuJoCo agent: python -m sf_examples.enjoy_mujoco --save_video"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["enjoy", *sys.argv[1:]]))
