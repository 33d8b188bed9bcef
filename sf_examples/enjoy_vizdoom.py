"""Watch, record or publish a Doom agent: python -m sf_examples.enjoy_vizdoom --save_video --push_to_hub"""

import sys

import sf_core

if __name__ == "__main__":
    sys.exit(sf_core.main(["enjoy", *sys.argv[1:]]))
