"""One small classifier, built in each of the three ways, and data that it can learn."""

import numpy as np

from zeropoint import Model, Sequential, nn
from zeropoint import functional as F

LOSS = "sparse_categorical_crossentropy"
X = np.random.default_rng(0).standard_normal((50, 4))
Y = X[:, :3].argmax(axis=1)


def layers():
    return [
        nn.Dense(8),
        nn.BatchNormalization(),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Dense(3, "softmax"),
    ]


def sequential():
    return Sequential(layers())


def functional():
    x = inputs = nn.Input((4,), name="features")
    for layer in layers():
        x = layer(x)
    return Model(inputs=inputs, outputs=x)


class Classifier(Model):
    def __init__(self, width=8):
        self.width, self.dropout, self.head = width, nn.Dropout(0.1), nn.Dense(3)

    def build(self, input_shape):
        self.add_weight("matrix", (input_shape[-1], self.width), "glorot_uniform")

    def forward(self, x):
        return self.head(self.dropout(F.relu(x @ self.matrix)))


WAYS = [sequential, functional, Classifier]


def compiled(make=sequential, optimizer="adam"):
    model = make()
    model.compile(LOSS, optimizer, ["accuracy"])
    return model


def two_towers():
    """Named inputs and outputs, and a layer that is used twice."""
    left, right = nn.Input((4,), name="left"), nn.Input((4,), name="right")
    shared = nn.Dense(6, "tanh", name="shared")
    joined = nn.Concatenate()([shared(left), shared(right)])
    outputs = [nn.Dense(3, "softmax", name="kind")(joined), nn.Dense(1, name="size")(joined)]
    return Model(inputs=[left, right], outputs=outputs)


def assert_same_weights(first, second):
    np.testing.assert_equal(first.state_dict(), second.state_dict())
