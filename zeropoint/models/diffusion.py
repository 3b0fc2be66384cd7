"""A U-Net, the noise schedule and the samplers, for images with values from -1 to 1.

At a time from 0 to 1, noisy = alpha * image + sigma * noise, where alpha^2 + sigma^2 = 1.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from zeropoint import functional as F
from zeropoint import nn
from zeropoint.autograd import Tensor

_TIME_WIDTH = 64


class UNet(nn.Module):
    """Images (batch, height, width, channels) and their times (batch,) to arrays like the images.

    Each of `widths` is the channels of a level with half the resolution of the one before. That
    goes for the first too: nothing runs at full resolution, which costs a CPU the most.
    """

    per_example = True

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        self.time = [nn.Dense(_TIME_WIDTH, activation="swish") for _ in range(2)]
        self.down = [
            nn.Conv2D(width, 3 if level else 4, strides=2, padding="same")
            for level, width in enumerate(widths)
        ]
        self.encoder = [Block(width) for width in widths]
        self.up = [nn.Dense(width) for width in widths[:-1]]
        self.decoder = [Block(width) for width in widths[:-1]]
        self.head = nn.Conv2D(4 * channels, 3, padding="same", kernel_initializer="zeros")

    def forward(self, images: Tensor, times: np.ndarray) -> Tensor:
        time = self.time[1](self.time[0](time_features(times))).reshape(len(times), 1, 1, -1)
        x, skips = images, []
        for down, block in zip(self.down, self.encoder, strict=True):
            x = block(down(x), time)
            skips.append(x)
        for level in reversed(range(len(self.decoder))):
            larger = _cropped(F.upsample2d(self.up[level](x)), skips[level])
            x = self.decoder[level](larger + skips[level], time)
        return _cropped(_depth_to_space(self.head(x)), images)


class Block(nn.Module):
    """A residual block, scaled and shifted by the time's embedding. It starts as the identity."""

    per_example = True

    def __init__(self, width: int) -> None:
        self.first = nn.Conv2D(width, 3, padding="same", use_bias=False)
        self.scale = nn.Dense(width, bias_initializer="ones")
        self.shift = nn.Dense(width)
        self.second = nn.Conv2D(width, 3, padding="same", kernel_initializer="zeros")

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return x + self.second(F.swish(self.first(x) * self.scale(time) + self.shift(time)))


def time_features(times: np.ndarray) -> Tensor:
    """A sinusoidal embedding of times from 0 to 1, with frequencies from 1 to 200."""
    angles = np.outer(times, np.geomspace(1, 200, _TIME_WIDTH // 2))
    return Tensor(np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32))


def _depth_to_space(x: Tensor) -> Tensor:
    """(batch, height, width, 4 * channels) to (batch, 2 * height, 2 * width, channels)."""
    batch, height, width, _ = x.shape
    squares = x.reshape(batch, height, width, 2, 2, -1)
    return squares.transpose(0, 1, 3, 2, 4, 5).reshape(batch, 2 * height, 2 * width, -1)


def _cropped(x: Tensor, like: Tensor) -> Tensor:
    """Halving an odd size rounds up, so doubling it again gives a pixel too many."""
    return x if x.shape == like.shape else x[:, : like.shape[1], : like.shape[2]]


# From noisy images and their times, the noise in them.
Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]

# The angles of time 0 and time 1. The samplers divide by alpha and sigma, so neither is 0.
_FIRST_ANGLE, _LAST_ANGLE = 0.0125, math.pi / 2 - 0.01


def mix(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cosine schedule: `alpha` and `sigma` at each time, of shape (times, 1, 1, 1)."""
    angles = (_FIRST_ANGLE + (_LAST_ANGLE - _FIRST_ANGLE) * times).reshape(-1, 1, 1, 1)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def denoise(
    predict: Predictor, x: np.ndarray, steps: int, rng: "np.random.Generator | None"
) -> np.ndarray:
    """The images that the pure noise `x` leads to, in `steps` even steps from time 1 to time 0.

    Each step estimates the image, and mixes it with less noise than before. DDIM, without `rng`,
    uses the predicted noise for that. The ancestral sampler swaps a part of it for fresh noise,
    which draws from the posterior of the earlier step, given the later one and the image.
    """
    times = np.linspace(1, 0, steps + 1)
    alpha, sigma = mix(times)
    for step in range(steps):
        noise = predict(x, np.full(len(x), times[step]))
        image = np.clip((x - sigma[step] * noise) / alpha[step], -1, 1)
        noise = (x - alpha[step] * image) / sigma[step]  # which agrees with the clipped image
        if rng is not None:
            kept = (alpha[step] / sigma[step]) / (alpha[step + 1] / sigma[step + 1])
            noise = kept * noise + np.sqrt(1 - kept**2) * rng.standard_normal(x.shape, np.float32)
        x = alpha[step + 1] * image + sigma[step + 1] * noise
    return image
