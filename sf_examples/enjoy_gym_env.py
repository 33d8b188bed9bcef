"""Watch, record or publish an agent for any Gymnasium env: python -m sf_examples.enjoy_gym_env --save_video"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["enjoy", *sys.argv[1:]]))
