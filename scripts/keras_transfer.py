"""A Keras program, but for its imports: transfer learning with frozen layers.

    python scripts/keras_transfer.py /usr/share/datasets/fashion-mnist

A network learns eight kinds of clothes. Its features then tell the two others apart, sneakers and
ankle boots, from 300 examples.
"""

import sys
from pathlib import Path

import numpy as np
from fashion_mnist import read_split

from zeropoint import keras
from zeropoint.keras import layers

(x_train, y_train), (x_test, y_test) = (read_split(Path(sys.argv[1]), s) for s in ("train", "t10k"))
is_new, is_new_test = np.isin(y_train, (7, 9)), np.isin(y_test, (7, 9))

source = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Rescaling(2.0, offset=-1),
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, strides=2, use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.Activation("relu", name="features"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(10),
    ]
)
source.compile(
    optimizer=keras.optimizers.Adam(5e-3),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[keras.metrics.SparseCategoricalAccuracy(name="acc")],
)
source.fit(x_train[~is_new][:10_000], y_train[~is_new][:10_000], epochs=2, verbose=2)

base = keras.Model(source.inputs, source.get_layer("features").output, name="base")
base.trainable = False
before = base.get_weights()

inputs = keras.Input(shape=(28, 28, 1))
x = base(inputs, training=False)
x = layers.GlobalMaxPooling2D()(x)
x = layers.Dropout(0.1)(x)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))
model.summary()

x_new, y_new = x_train[is_new][:300], y_train[is_new][:300] == 9
test = x_test[is_new_test], y_test[is_new_test] == 9
metrics = ["accuracy", keras.metrics.Precision(), keras.metrics.Recall(), keras.metrics.AUC()]
model.compile(keras.optimizers.RMSprop(learning_rate=1e-2), "binary_crossentropy", metrics=metrics)
model.fit(x_new, y_new, epochs=20, verbose=0)
print("Base unchanged:", all(map(np.array_equal, before, base.get_weights())))
print("Frozen:", model.evaluate(*test, verbose=0, return_dict=True))

base.trainable = True
for layer in base.layers:
    if isinstance(layer, layers.BatchNormalization):
        layer.trainable = False
model.compile(keras.optimizers.Adam(1e-3), loss="binary_crossentropy", metrics=metrics)
model.fit(x_new, y_new, epochs=10, verbose=0)
print("Fine-tuned:", model.evaluate(*test, verbose=0, return_dict=True))
