"""Contrastive training on ragged point clouds: python contrastive_training.py CLOUDS STEPS

Each cloud is an ellipsoid. The encoder learns to tell which two samples of points come from the same one.
"""

import sys

import torch
from torch import nn

import xpdist as xd

clouds, steps = map(int, sys.argv[1:])
torch.manual_seed(0)
edge_network = nn.Sequential(nn.Linear(6, 32), nn.ReLU())
head = nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 64))
optimiser = torch.optim.Adam([*edge_network.parameters(), *head.parameters()], lr=0.01)


def sample(axes):
    """From 12 to 40 points of each cloud, in one array, and the cloud of each point."""
    owners = torch.repeat_interleave(torch.randint(12, 41, (len(axes),)))
    return nn.functional.normalize(torch.randn(len(owners), 3)) * axes[owners], owners


def encode(points, owners):
    # One call finds the neighbours within every cloud, in time that follows the clouds' own sizes.
    near = xd.knn(points, k=4, groups=owners).indices
    centres = points[:, None].expand(-1, 4, -1)
    features = edge_network(torch.cat([centres, points[near] - centres], dim=-1)).mean(1)
    means = torch.zeros(clouds, 32).index_add(0, owners, features) / owners.bincount()[:, None]
    return nn.functional.normalize(head(means))


for step in range(steps):
    axes = 0.1 + 2 * torch.rand(clouds, 3)
    x, y = encode(*sample(axes)), encode(*sample(axes))
    # Every other cloud is a negative, and no matrix of clouds by clouds is held, forward or backward.
    every = xd.reduce(x, y, "dot", similarity=True, op="logsumexp", kernel=lambda xp, s: s / 0.1)
    loss = (every - (x * y).sum(1) / 0.1).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")
