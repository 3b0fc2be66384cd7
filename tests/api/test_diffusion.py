import json

import numpy as np
import pytest

from zeropoint import DDPM, Callback, Checkpoint, Model, Sequential, ZeroPointError, nn, optim
from zeropoint.models.diffusion import UNet, denoise, mix
from zeropoint.nn.module import watching

SHAPE = (4, 4)
PIXELS = np.random.default_rng(0).integers(0, 256, (24, *SHAPE), np.uint8)
QUIET = {"batch_size": 8, "verbose": False}

# The toy distribution: one grey half on a dark ground, with these probabilities.
PATTERNS = np.full((3, *SHAPE), 0.2, np.float32)
PATTERNS[0, :2] = PATTERNS[1, 2:] = PATTERNS[2, :, :2] = 0.8
SHARES = [0.5, 0.3, 0.2]


def small(shape=SHAPE):
    return DDPM(shape, widths=(8, 8))


def trained():
    model = small()
    model.fit(PIXELS, **QUIET)
    return model


def drawn(model):
    return model.sample(3, steps=4, seed=0)


def assert_same_weights(one, other):
    np.testing.assert_equal(one.state_dict(), other.state_dict())
    np.testing.assert_equal(one.updater.state_dict(), other.updater.state_dict())


@pytest.fixture(scope="module")
def toy():
    model = DDPM(SHAPE, widths=(32,))
    schedule = optim.WarmupLinear(8e-3, steps=800)
    model.compile(optimizer=optim.Updater(optim.Muon(), schedule=schedule))
    images = np.repeat(PATTERNS, [round(share * 640) for share in SHARES], axis=0)
    model.fit(images, epochs=80, batch_size=64, verbose=False)
    return model


def nearest_patterns(samples):
    """For each sample, the index of the nearest pattern, and whether it is close to that one."""
    distances = np.sqrt(((samples[:, None] - PATTERNS) ** 2).mean(axis=(2, 3)))
    return distances.argmin(axis=1), distances.min(axis=1) < 0.1


@pytest.mark.parametrize("sampler", ["ancestral", "ddim"])
def test_a_toy_distribution_is_learned(toy, sampler):
    nearest, is_close = nearest_patterns(toy.sample(500, 30, seed=0, sampler=sampler))
    assert is_close.mean() > 0.9
    np.testing.assert_allclose(np.bincount(nearest) / 500, SHARES, atol=0.08)


def test_an_untrained_model_fails_that_measure():
    assert not nearest_patterns(small().sample(100, 5, seed=0))[1].any()


@pytest.mark.parametrize("adds_noise", [True, False])
def test_with_the_exact_predictor_a_sampler_gives_the_true_gaussian(adds_noise):
    mean, deviation, rng = 0.3, 0.15, np.random.default_rng(0)

    def predict(noisy, times):
        signal, spread = mix(times[:1])
        return spread * (noisy - signal * mean) / ((signal * deviation) ** 2 + spread**2)

    start = rng.standard_normal((5000, 1, 1, 1), np.float32)
    samples = denoise(predict, start, 500, rng if adds_noise else None)
    assert samples.mean() == pytest.approx(mean, abs=0.01)
    assert samples.std() == pytest.approx(deviation, rel=0.05)
    # DDIM maps each start to one end, and the ancestral sampler forgets where it began.
    correlation = np.corrcoef(start.ravel(), samples.ravel())[0, 1]
    assert correlation == pytest.approx(0 if adds_noise else 1, abs=0.05)


def test_steps_choose_the_sampler_and_a_seed_fixes_the_result(monkeypatch):
    monkeypatch.setattr("zeropoint.api.ddpm.ANCESTRAL_STEPS", 4)
    model = trained()
    ancestral, ddim = (model.sample(3, 4, 0, sampler) for sampler in ("ancestral", "ddim"))
    np.testing.assert_array_equal(model.sample(3, seed=0), ancestral)
    np.testing.assert_array_equal(model.sample(3, steps=4, seed=0), ddim)
    assert not np.allclose(ancestral, ddim)
    assert not np.allclose(model.sample(3, 4), model.sample(3, 4))


def test_many_images_are_sampled_a_few_at_a_time(monkeypatch):
    model = trained()
    whole = drawn(model)
    monkeypatch.setattr("zeropoint.api.ddpm._PIXELS_AT_ONCE", 32)
    sizes = set()

    def note(module, inputs, result):
        if isinstance(module, UNet):
            sizes.add(len(result))
        return result

    with watching(note):
        np.testing.assert_allclose(drawn(model), whole, atol=1e-4)
    assert sizes == {2, 1}


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (6, 9, 3), (4, 4, 1)])
def test_any_image_shape_trains_every_weight_and_samples(shape):
    model = small(shape)
    before = model.state_dict()
    model.fit(np.random.default_rng(0).random((32, *shape)), **QUIET)
    assert not [name for name, x in model.state_dict().items() if np.array_equal(x, before[name])]
    samples = drawn(model)
    assert samples.shape == (3, *shape) and samples.dtype == np.float32
    assert 0 <= samples.min() <= samples.max() <= 1


@pytest.mark.parametrize("images", [PIXELS / 255, PIXELS[..., None], list(PIXELS), PIXELS.tolist()])
def test_other_forms_of_the_same_images_give_the_same_loss(images):
    model = small()
    assert model.evaluate(images) == model.evaluate(PIXELS)


def test_the_loss_is_the_squared_error_of_the_predicted_noise():
    # A new U-Net gives zero, so the prediction is spread * noisy. For images that are all zero in
    # the model's scale, the error is then -signal^2 * noise, and the mean of cos^4 is 3/8.
    grey = np.full((2000, *SHAPE), 0.5)
    assert small().evaluate(grey, batch_size=2000)["loss"] == pytest.approx(3 / 8, abs=0.02)


def test_validation_takes_images():
    result = small().fit(PIXELS, epochs=2, validation_data=PIXELS[:5], **QUIET)
    assert len(result.history["val_loss"]) == 2


def test_sampling_uses_the_averaged_weights_and_leaves_the_latest():
    model, plain = trained(), small()
    latest = model.state_dict()
    plain.load_state_dict(latest)
    assert not np.allclose(drawn(model), drawn(plain))
    np.testing.assert_equal(model.state_dict(), latest)
    with model.updater.averager.applied():
        plain.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(drawn(model), drawn(plain))


def test_weights_that_are_loaded_are_not_hidden_by_the_old_average():
    model, new = trained(), small()
    model.load_state_dict(new.state_dict())
    np.testing.assert_array_equal(drawn(model), drawn(new))


def test_likely_mistakes_that_could_be_meant_get_a_notice(caplog):
    small().evaluate(PIXELS)
    assert not caplog.text
    small((3, 8, 8))
    assert "channels come last" in caplog.text
    small().evaluate(PIXELS % 2)
    assert "nearly black" in caplog.text


@pytest.mark.parametrize("optimizer", ["adam", optim.SGD(lr=0.1)])
def test_another_optimizer_is_averaged_too(optimizer):
    model = small()
    model.compile(optimizer=optimizer)
    model.fit(PIXELS, **QUIET)
    assert model.updater.averager.count == 3


def test_a_run_that_stops_inside_an_epoch_resumes_exactly(tmp_path):
    class Stop(Callback):
        def on_step(self, loop, row):
            loop.stop = row["step"] == 4

    whole, resumed = small(), small()
    whole.fit(PIXELS, epochs=3, **QUIET)
    small().fit(PIXELS, epochs=3, callbacks=[Stop(), Checkpoint(tmp_path)], **QUIET)
    resumed.fit(PIXELS, epochs=3, callbacks=[Checkpoint(tmp_path)], resume=True, **QUIET)
    assert_same_weights(resumed, whole)
    assert resumed.history.history == whole.history.history
    np.testing.assert_array_equal(drawn(DDPM.from_pretrained(tmp_path)), drawn(whole))


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_saved_model_gives_the_same_samples_and_trains_on(tmp_path, with_optimizer):
    model = trained()
    model.save_pretrained(tmp_path, with_optimizer=with_optimizer)
    assert (tmp_path / "optimizer.safetensors").exists() == with_optimizer
    loaded = DDPM.from_pretrained(tmp_path)
    np.testing.assert_array_equal(drawn(loaded), drawn(model))
    loaded.fit(PIXELS, **QUIET)
    assert loaded.updater.optimizer.t == (6 if with_optimizer else 3)


def test_a_pushed_model_gives_the_same_samples(hub):
    hub.log_in("me")
    model = trained()
    model.push_to_hub("me/clothes")
    files = hub.files("me/clothes")
    assert "optimizer.safetensors" not in files
    assert json.loads(files["config.json"])["model_type"] == "zeropoint_ddpm"
    assert b'DDPM.from_pretrained("me/clothes")' in files["README.md"]
    assert b"pipeline_tag: unconditional-image-generation" in files["README.md"]
    np.testing.assert_array_equal(drawn(DDPM.from_pretrained("me/clothes")), drawn(model))


def test_a_run_goes_on_exactly_from_the_hub(hub):
    hub.log_in("me")
    model = trained()
    model.push_to_hub("me/clothes", with_optimizer=True)
    loaded = DDPM.from_pretrained("me/clothes")
    for each in (model, loaded):
        each.fit(PIXELS, **QUIET)
    assert_same_weights(loaded, model)


def test_a_model_of_another_kind_names_its_loader(tmp_path, base):
    small().save_pretrained(tmp_path / "ddpm")
    Sequential([nn.Input((2,)), nn.Dense(1)]).save(tmp_path / "dense")
    for load, folder, advice in [
        (Model.load, tmp_path / "ddpm", "Use DDPM.from_pretrained"),
        (DDPM.from_pretrained, tmp_path / "dense", "Use Model.load"),
        (DDPM.from_pretrained, base, "Use ZeroPoint.from_pretrained"),
    ]:
        with pytest.raises(ZeroPointError, match=advice):
            load(folder)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DDPM(28), "image_shape must be a tuple"),
        (lambda: DDPM((100, 28, 28, 1)), "shape of one image"),
        (lambda: DDPM((28, 0)), "Each size in image_shape"),
        (lambda: DDPM(SHAPE, widths=()), "widths must be a tuple"),
        (lambda: small().fit(PIXELS[0]), r"shape \(4, 4\), and this model takes \(n, 4, 4\)"),
        (lambda: small().fit(PIXELS[:, None]), "channels last"),
        (lambda: small().fit(PIXELS[:0]), r"shape \(0, 4, 4\)"),
        (lambda: small().fit(PIXELS.astype(float)), "floats from 0 to 1"),
        (lambda: small().fit(PIXELS / 127.5 - 1), "floats from 0 to 1"),
        (lambda: small().fit(PIXELS * np.nan), "nan"),
        (lambda: small().fit([PIXELS[0], PIXELS[0, :2]]), "of one shape"),
        (lambda: small().fit("pictures/"), "must be an array"),
        (lambda: small().fit(PIXELS, validation_data=PIXELS[:, :2]), "this model takes"),
        (lambda: small().predict(PIXELS), "Use sample"),
        (lambda: small().sample(0), "n must be"),
        (lambda: small().sample(1, steps=0), "steps must be"),
        (lambda: small().sample(1, seed=-1), "seed must be"),
        (lambda: small().sample(1, sampler="euler"), "ancestral"),
    ],
)
def test_bad_input_is_explained(mistake, message):
    with pytest.raises(ZeroPointError, match=message):
        mistake()


def test_sampling_leaves_the_weights_alone_meanwhile(monkeypatch):
    model, seen, noise_in = DDPM((4, 4), widths=(8,)), [], DDPM._noise_in
    model.fit(np.linspace(0, 1, 64).reshape(4, 4, 4), 3, verbose=False)
    weights = model.state_dict()

    def looking(*arguments):  # as another thread might, at that moment
        seen.append(model.state_dict())
        return noise_in(*arguments)

    monkeypatch.setattr(DDPM, "_noise_in", looking)
    model.sample(1, steps=1)
    np.testing.assert_equal(seen, [weights])
