"""The example's second-order search, with the radius of MandyMo/DARTS: 0.01 over the norm of the weights."""

import sys
from pathlib import Path

import torch

import shim as amp

sys.path.insert(0, str(Path(__file__).parents[3]))
from examples.darts import data, network, search


class Search(search.Search):
    def hessian_product(self, direction, train):
        radius = 0.01 / search.flatten(amp.master_params(self.sgd)).norm()  # here
        search.RADIUS = radius * direction.norm()
        return super().hessian_product(direction, train)


train, validation = data.halves(8, sys.argv[1])
with torch.device(sys.argv[1]):
    searching = Search(network.Network(network.Space(channels=8, cells=3, nodes=2)), "O1")
for ours, theirs in zip(data.batches(train, 16, 0), data.batches(validation, 16, 0), strict=True):
    searching.second_order_step(ours, theirs)
    searching.weight_step(*ours)
