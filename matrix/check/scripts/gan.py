"""A convolutional GAN with batch norm, spectral norm, dropout and an averaged generator. It seeds nothing."""

import copy
import sys

import torch
from apex import amp
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader

device = sys.argv[1]
digits = torch.tensor(load_digits().images / 8 - 1, dtype=torch.float32)[:, None]
generator = nn.Sequential(
    nn.ConvTranspose2d(16, 16, 4, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
).to(device)
critic = nn.Sequential(
    nn.utils.spectral_norm(nn.Conv2d(1, 8, 4, 2, 1)),
    nn.LeakyReLU(0.2),
    nn.Conv2d(8, 16, 4, 2, 1),
    nn.BatchNorm2d(16),
    nn.LeakyReLU(0.2),
    nn.Dropout(0.2),
    nn.Conv2d(16, 1, 2),
).to(device)
average = copy.deepcopy(generator).requires_grad_(False)
optimizers = [torch.optim.Adam(model.parameters(), 2e-4, (0.5, 0.999)) for model in (critic, generator)]
_, (for_critic, for_generator) = amp.initialize([critic, generator], optimizers, opt_level="O1", num_losses=3)


def descend(images, label, optimizer, loss_id):
    scores = critic(images)
    loss = binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))
    with amp.scale_loss(loss, optimizer, loss_id) as scaled_loss:
        scaled_loss.backward()


while True:
    for real in DataLoader(digits, 32, shuffle=True):
        fake = generator(torch.randn(len(real), 16, 1, 1, device=device))
        critic.zero_grad()
        descend(real.to(device), 1.0, for_critic, 0)
        descend(fake.detach(), 0.0, for_critic, 1)
        for_critic.step()
        generator.zero_grad()
        descend(fake, 1.0, for_generator, 2)
        for_generator.step()
        for mean, weight in zip(average.parameters(), amp.master_params(for_generator), strict=True):
            mean.lerp_(weight.detach(), 0.01)
