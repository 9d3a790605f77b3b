"""A convolutional GAN with batch norm, in plain PyTorch."""

import torch
from torch import nn


def init_weights(module):
    name = module.__class__.__name__
    if "Conv" in name:
        nn.init.normal_(module.weight.data, 0.0, 0.02)
    elif "BatchNorm" in name:
        nn.init.normal_(module.weight.data, 1.0, 0.02)
        nn.init.constant_(module.bias.data, 0)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(6, 8, 4, 1, 0, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
            nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False),
            nn.Tanh(),
        )

    def forward(self, noise):
        return self.main(noise)


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(1, 4, 4, 2, 1, bias=False),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(4, 8, 4, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(8, 1, 2, 1, 0, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, images):
        return self.main(images).view(-1, 1).squeeze(1)


def main(seed, path):
    torch.manual_seed(0)
    generator = Generator()
    generator.apply(init_weights)
    discriminator = Discriminator()
    discriminator.apply(init_weights)
    criterion = nn.BCELoss()
    optimizer_d = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999), eps=1e-4)
    optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999), eps=1e-4)
    torch.manual_seed(seed)
    fixed_noise = torch.randn(4, 6, 1, 1)
    log = []
    for real in torch.randn(12, 1, 8, 8).split(4):
        discriminator.zero_grad()
        label = torch.full((len(real),), 1.0)
        output = discriminator(real)
        error_real = criterion(output, label)
        error_real.backward()
        fake = generator(torch.randn(len(real), 6, 1, 1))
        label.fill_(0.0)
        error_fake = criterion(discriminator(fake.detach()), label)
        error_fake.backward()
        optimizer_d.step()

        generator.zero_grad()
        label.fill_(1.0)
        error_g = criterion(discriminator(fake), label)
        error_g.backward()
        optimizer_g.step()
        log += [(error_real + error_fake).item(), error_g.item(), output.mean().item()]
    with torch.no_grad():
        samples = generator(fixed_noise).detach().cpu()
    torch.save({"g": generator.state_dict(), "d": discriminator.state_dict(), "samples": samples, "log": log}, path)
