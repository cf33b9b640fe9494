"""`unseeded.py SCRIPT ARGS` runs a script with its calls of `torch.manual_seed` left out."""

import os
import runpy
import sys

import torch

torch.manual_seed = lambda seed: None
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
