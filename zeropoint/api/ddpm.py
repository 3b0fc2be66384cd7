"""DDPM: a Model that learns to make images like those that it is shown."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np

from zeropoint import optim
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.machine import require_memory
from zeropoint.base.notices import notice
from zeropoint.base.threads import using_threads
from zeropoint.functional.random import generator
from zeropoint.keras.data import as_arrays, is_stream
from zeropoint.keras.history import History
from zeropoint.keras.model import Model
from zeropoint.keras.saving import ModelKind
from zeropoint.models.diffusion import UNet, denoise, mix
from zeropoint.nn.initializers import Shape
from zeropoint.nn.symbols import trial
from zeropoint.training.saving import Snapshot

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

ANCESTRAL_STEPS = 1000
_PIXELS_AT_ONCE = 1 << 14  # when sampling, so that memory doesn't grow with the number of images


class DDPM(Model):
    """Diffusion for images of shape (height, width) or (height, width, channels).

    `widths` has the channels of each level of the U-Net. It is compiled from the start.
    """

    per_example = True
    _kind = ModelKind("zeropoint_ddpm", "unconditional-image-generation", "diffusion")

    def __init__(self, image_shape: Sequence[int], widths: Sequence[int] = (32, 48, 64)) -> None:
        self.image_shape = checked_shape(image_shape)
        self._shape = with_channels(self.image_shape)
        self.unet = UNet(self._shape[2], sizes("widths", widths, "(32, 48, 64)"))
        with trial(self):  # Layers make their weights on the first call.
            self(np.zeros((1, *self.image_shape), np.float32))
        self.compile()

    def forward(self, x: Tensor) -> Tensor:
        """Add noise to images from 0 to 1, and give the error in predicting it.

        Training brings that towards zero. In evaluation mode, the noise depends only on the images.
        """
        images = 2 * np.asarray(x, np.float32).reshape(len(x), *self._shape) - 1
        rng = generator() if self.training else np.random.default_rng(zlib.crc32(images.tobytes()))
        # Evenly spaced times, in place of independent ones, make the loss less noisy.
        times = (rng.permutation(len(images)) + rng.random()) / len(images)
        signal, spread = mix(times)
        noise = rng.standard_normal(images.shape, np.float32)
        return (self._noise_in(signal * images + spread * noise, times) - noise).reshape(x.shape)

    def _noise_in(self, noisy: np.ndarray, times: np.ndarray) -> Tensor:
        """At late times the input is nearly the answer, so the U-Net gives only a correction."""
        signal, spread = mix(times)
        return self.unet(Tensor(noisy), times) * signal + spread * noisy

    def compile(self, loss: Any = "mse", optimizer: Any = None, *args: Any, **more: Any) -> None:
        """As for any Model. An optimizer that is not in an Updater gets clipping and averaging."""
        optimizer = optim.Muon(lr=5e-3) if optimizer is None else optimizer
        if isinstance(optimizer, str):
            optimizer = optim.from_config({"name": optimizer})
        if not isinstance(optimizer, optim.Updater):
            averager = optim.ModelAverager(decay=0.98)
            optimizer = optim.Updater(optimizer, averager=averager, clip_norm=1.0)
        super().compile(loss, optimizer, *args, **more)

    def fit(  # type: ignore[override]
        self, images: Any, epochs: int = 1, *, validation_data: Any = None, **options: Any
    ) -> History:
        """Train on an array of images: floats from 0 to 1, or integers from 0 to 255.

        `validation_data` is more images. `options` are the other keywords of `Model.fit`.
        """
        held_out = None if validation_data is None else self._examples(validation_data)
        return super().fit(*self._examples(images), epochs, validation_data=held_out, **options)

    def evaluate(  # type: ignore[override]
        self, images: Any, batch_size: int | None = None
    ) -> dict[str, float]:
        """The loss of the averaged weights on `images`."""
        return Model.evaluate(self._averaged(), *self._examples(images), batch_size)

    def predict(self, x: Any, batch_size: int | None = None) -> NoReturn:
        """Not for this kind of model."""
        raise ZeroPointError("A DDPM takes no input to predict from. Use sample(n) to make images.")

    def sample(
        self, n: int, steps: int | None = None, seed: int | None = None, sampler: str | None = None
    ) -> np.ndarray:
        """New images from 0 to 1, of shape (n, *image_shape), made with the averaged weights.

        `sampler` is "ancestral" or "ddim". By default it is DDIM if `steps` is given, and
        otherwise ancestral, in 1,000 steps.
        """
        from tqdm import tqdm

        default = "ancestral" if steps is None else "ddim"
        adds_noise = checks.choice(
            "sampler", sampler or default, {"ancestral": True, "ddim": False}
        )
        n = checks.integer("n", n)
        steps = ANCESTRAL_STEPS if steps is None else checks.integer("steps", steps)
        rng = np.random.default_rng(None if seed is None else checks.integer("seed", seed, least=0))
        require_memory(8 * n * math.prod(self._shape), f"Sampling {n:,} images", "Ask for fewer.")
        x = rng.standard_normal((n, *self._shape), np.float32)
        size = max(_PIXELS_AT_ONCE // (self._shape[0] * self._shape[1]), 1)
        model = self._averaged()

        def predict(noisy: np.ndarray, times: np.ndarray) -> np.ndarray:
            bar.update(len(noisy))
            return model._noise_in(noisy, times).data

        bar = tqdm(total=n * steps, unit="step", leave=False, disable=None)  # only on a terminal
        with bar, using_threads(), trial(model):
            for batch in np.split(x, range(size, n, size)):
                batch[:] = denoise(predict, batch, steps, rng if adds_noise else None)
        return (x.reshape(n, *self.image_shape) + 1) / 2

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Take these weights, and forget the average of the earlier ones, which would hide them."""
        super().load_state_dict(state)
        if (averager := self.updater.averager) is not None:
            averager._bind(averager.params)

    def save_pretrained(self, folder: str | PathLike[str], *, with_optimizer: bool = False) -> None:
        """Write the averaged weights, or `with_optimizer`, all that `fit` needs to go on."""
        self.save(folder, with_optimizer=with_optimizer)

    def push_to_hub(
        self, repo_id: str, *, with_optimizer: bool = False, **options: Any
    ) -> CommitInfo:
        """Publish the files of `save_pretrained`. `options` are those of `Model.push_to_hub`."""
        return super().push_to_hub(repo_id, with_optimizer=with_optimizer, **options)

    @classmethod
    def from_pretrained(cls, source: str | PathLike[str], **access: Any) -> DDPM:
        """Load a folder or a Hub repo. `access` has the keywords of `Model.load`."""
        return cast(DDPM, cls.load(source, **access))

    def _snapshot(self, with_optimizer: bool) -> Snapshot:
        """The optimizer's state holds the averaged weights. Without it, they are the ones saved."""
        return Model._snapshot(self if with_optimizer else self._averaged(), with_optimizer)

    def _averaged(self) -> Self:
        """A copy with the averaged weights. This model stays as it is, for other threads."""
        averager = self.updater.averager
        if averager is None or not (averages := averager._averages()):
            return self
        params = averager.params
        memo = {id(params[index].data): average for index, average in averages.items()}
        parts = {name: part for name, part in vars(self).items() if not name.startswith("_")}
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | copy.deepcopy(parts, memo))
        twin._trains_all = False  # The optimizer is shared, and stays bound to this model.
        return twin

    def _examples(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `x` and `y` of a Model: images from 0 to 1, and the error wanted, which is none."""
        scaled = as_images(images, self.image_shape)
        return scaled, np.broadcast_to(np.float32(0), scaled.shape)


def sizes(name: str, values: Any, example: str) -> Shape:
    """`values`, if they are one or more whole numbers above 0."""
    if not isinstance(values, tuple | list) or not values:
        raise ZeroPointError(f"{name} must be a tuple such as {example}, not {values!r:.60}.")
    return tuple(checks.integer(f"Each size in {name}", value) for value in values)


def checked_shape(image_shape: Any) -> Shape:
    """`image_shape`, if it is that of one image."""
    shape = sizes("image_shape", image_shape, "(28, 28, 1)")
    if len(shape) not in (2, 3):
        raise ZeroPointError(
            f"image_shape is {shape}. Give the shape of one image: (height, width) or (height, "
            "width, channels)."
        )
    height, _, channels = with_channels(shape)
    if height <= 4 < channels:
        notice(f"image_shape {shape} means {channels} channels, as channels come last.")
    return shape


def with_channels(shape: Shape) -> Shape:
    """(height, width) counts as (height, width, 1)."""
    return (*shape, 1) if len(shape) == 2 else shape


def as_images(given: Any, shape: Shape) -> np.ndarray:
    """A float32 array of shape (n, *shape), from 0 to 1."""
    images = _one_array(given)
    if with_channels(images.shape[1:]) != with_channels(shape) or not len(images):
        raise ZeroPointError(
            f"The images have shape {images.shape}, and this model takes (n, "
            f"{', '.join(map(str, shape))}), with any channels last. Reshape them, or make a DDPM "
            "with their image_shape."
        )
    darkest, lightest = images.min(), images.max()
    white = 255 if images.dtype.kind in "iu" else 1
    if not 0 <= darkest <= lightest <= white:
        raise ZeroPointError(
            f"The images are {images.dtype}, from {darkest:g} to {lightest:g}. They must be "
            "floats from 0 to 1, or integers from 0 to 255."
        )
    if lightest == 1 < white:
        notice("These images are nearly black, as integers go up to 255. Floats go up to 1.")
    images = images.astype(np.float32, copy=False).reshape(-1, *shape)
    return images if white == 1 else images / white


def _one_array(given: Any) -> np.ndarray:
    if is_stream(given) or isinstance(given, str | PathLike | dict):
        raise ZeroPointError(f"The images must be an array, not a {type(given).__name__}.")
    images = as_arrays(given, "images")
    if isinstance(images, list) and len({np.shape(image) for image in images}) > 1:
        raise ZeroPointError("The images must be one array, or a list of arrays of one shape.")
    return np.asarray(images)
