"""A Keras program, but for its imports: a convolutional autoencoder that removes noise.

python scripts/keras_autoencoder.py /usr/share/datasets/fashion-mnist
"""

import sys
from pathlib import Path

import numpy as np
from fashion_mnist import read_split

from zeropoint import keras
from zeropoint.keras import layers

x_train = read_split(Path(sys.argv[1]), "train")[0][:10_000]
x_test = read_split(Path(sys.argv[1]), "t10k")[0][:2_000]
rng = np.random.default_rng(0)
noisy_train, noisy_test = (
    np.clip(x + rng.normal(0, 0.3, x.shape), 0, 1) for x in (x_train, x_test)
)

autoencoder = keras.Sequential(
    [
        keras.Input(shape=(28, 28, 1)),
        layers.Conv2D(16, (3, 3), activation="relu", padding="same"),
        layers.MaxPooling2D((2, 2), padding="same"),
        layers.Conv2D(16, (3, 3), strides=2, activation="relu", padding="same"),
        layers.Flatten(),
        layers.Dense(64, name="code"),
        layers.Dense(7 * 7 * 16, activation="relu"),
        layers.Reshape((7, 7, 16)),
        layers.Conv2DTranspose(16, (3, 3), strides=2, activation="relu", padding="same"),
        layers.Conv2DTranspose(1, (3, 3), strides=2, activation="sigmoid", padding="same"),
    ]
)
autoencoder.compile("adam", "binary_crossentropy", metrics=["mse"])
autoencoder.fit(
    x=noisy_train,
    y=x_train,
    epochs=4,
    batch_size=32,
    shuffle=True,
    validation_split=0.1,
    callbacks=[keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
    verbose=2,
)
score = autoencoder.evaluate(noisy_test, x_test, verbose=0)
print(f"Squared error: {np.mean((noisy_test - x_test) ** 2):.4f} before, {score[1]:.4f} after")

encoder = keras.Model(autoencoder.inputs, autoencoder.get_layer("code").output)
print("Codes:", encoder.predict(x_test, verbose=0).shape)
