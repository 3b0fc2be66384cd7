"""Short programs that run on Keras and on `zeropoint.keras` alike, whichever they are given.

scripts/record_keras_references.py stores what Keras gives.
"""

import numpy as np

RNG = np.random.default_rng(0)
SEQUENCES, IMAGES = RNG.normal(size=(6, 7, 3)), RNG.normal(size=(6, 4, 3, 2))
ROWS, WEIGHTS = RNG.normal(size=(60, 3)), RNG.uniform(0, 2, 60)
CLASSES, IS_RARE = RNG.integers(3, size=60), (ROWS[:, :1] + ROWS[:, 1:2] ** 2 > 1.5) * 1.0
# Padding at the end, at the start and in between.
IDS = np.array(
    [[3, 1, 4, 0, 0], [0, 0, 2, 2, 5], [1, 0, 3, 0, 2], [5, 4, 3, 2, 1], [2, 0, 0, 0, 0]]
)
TAGS = IDS[::-1] % 3
TEXTS = [
    "The cat sat; the DOG didn't!",
    "a  dog\tand a cat",
    "Élan\xa0vital, élan",
    "",
    "the [UNK]",
]
OTHER_TEXTS = ["the dog and the bird", "ÉLAN élan a cat sat on a mat today", "?"]


def on(x, make):
    """The squared error of the layers that `make(layers)` gives."""

    def program(keras):
        model = keras.Sequential([keras.Input(x.shape[1:]), *make(keras.layers)])
        shape = model.predict(x, verbose=0).shape
        return model, x, np.cos(np.arange(np.prod(shape))).reshape(shape), {"loss": "mse"}, {}

    return program


def masked(make):
    return on(IDS, lambda k: [k.Embedding(6, 3, mask_zero=True), *make(k)])


def sequences(kind, **options):
    return kind(2, return_sequences=True, **options)


def tagger(keras):
    k = keras.layers
    layers = [k.Embedding(6, 3, mask_zero=True), sequences(k.LSTM), k.Dense(3, "softmax")]
    how = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    weights = {"sample_weight": WEIGHTS[:25].reshape(5, 5)}
    return keras.Sequential([keras.Input((5,)), *layers]), IDS, TAGS, how, weights


def translator(keras):
    k, source, target = keras.layers, keras.Input((None,)), keras.Input((None,))
    words = k.Embedding(6, 3, mask_zero=True)
    _, *both = k.Bidirectional(k.LSTM(2, return_state=True))(words(source))
    state = [k.concatenate(both[0::2]), k.concatenate(both[1::2])]
    decoded = k.LSTM(4, return_sequences=True)(words(target), initial_state=state)
    model = keras.Model([source, target], k.Dense(3)(decoded))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return model, [IDS, IDS[::-1] % 5 + 1], TAGS, {"loss": loss}, {}


def transformer(keras):
    k, ids = keras.layers, keras.Input((5,))
    x = k.Embedding(6, 4, mask_zero=True)(ids)
    x = k.LayerNormalization()(k.add([x, k.MultiHeadAttention(2, 3)(x, x)]))
    return (
        keras.Model(ids, k.GlobalAveragePooling1D()(x)),
        IDS,
        ROWS[:5, :1] * [1, 2, 3, 4],
        {"loss": "mae"},
        {},
    )


def imbalanced(keras):
    m, dense = keras.metrics, keras.layers.Dense(1, "sigmoid", input_shape=(3,))
    metrics = [m.Precision(), m.Recall(0.3), m.AUC(), m.AUC(20, curve="PR", name="prc")]
    how = {"loss": "binary_crossentropy", "metrics": metrics}
    return keras.Sequential([dense]), ROWS, IS_RARE, how, {"class_weight": {0: 0.5, 1: 3.0}}


def regularized(keras):
    k, r = keras.layers, keras.regularizers
    layers = [
        k.Dense(4, kernel_regularizer=r.l1_l2(0.1, 0.2), bias_regularizer="l1"),
        k.Reshape((2, -1)),
        k.Conv1D(2, 1, kernel_regularizer="l2", trainable=False),
        k.LSTM(2, kernel_regularizer=r.L1(0.05), recurrent_regularizer=r.L2(0.3)),
        k.Dense(3, "softmax"),
    ]
    how, weights = {"loss": "categorical_crossentropy"}, {"class_weight": {0: 2.0, 2: 0.1}}
    return keras.Sequential([keras.Input((3,)), *layers]), ROWS, np.eye(3)[CLASSES], how, weights


def weighted(loss):
    def program(keras):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        options = {"sample_weight": WEIGHTS, "validation_split": 0.25}
        return model, ROWS, np.sign(ROWS[:, 1:]), {"loss": loss}, options

    return program


def lopsided(y_true, y_pred):
    return (y_pred[:, 0] - 2 * y_true[:, 1]) ** 2


def transposed(*args, **options):
    return on(IMAGES, lambda k: [k.Conv2DTranspose(3, *args, **options)])


# Each gives a model, x, y, and keywords for compile and for fit.
PROGRAMS = {
    "lstm": on(SEQUENCES, lambda k: [sequences(k.LSTM), k.LSTM(2, go_backwards=True)]),
    "gru": on(SEQUENCES, lambda k: [k.Bidirectional(sequences(k.GRU), "mul"), k.GRU(2)]),
    "masked lstm": masked(lambda k: [sequences(k.LSTM), k.Dense(2), k.LSTM(2)]),
    "masked gru": masked(lambda k: [sequences(k.GRU), k.GRU(2, go_backwards=True)]),
    "masked both ways": masked(lambda k: [k.Bidirectional(k.LSTM(2))]),
    "masked mean": masked(lambda k: [k.Bidirectional(sequences(k.LSTM)), k.GlobalAvgPool1D()]),
    "masked outputs": masked(lambda k: [k.Bidirectional(sequences(k.LSTM), "ave")]),
    "dropped mask": masked(lambda k: [sequences(k.LSTM), k.GlobalMaxPooling1D()]),
    "conv1d": on(
        SEQUENCES, lambda k: [k.Conv1D(2, 2, 2, "same"), k.MaxPooling1D(), k.Conv1D(2, 2)]
    ),
    "causal": on(SEQUENCES, lambda k: [k.Conv1D(2, 3, padding="causal"), k.AveragePooling1D(3, 2)]),
    "transposed": transposed(3),
    "transposed same": transposed((3, 4), 2, "same"),
    "transposed strided": transposed((3, 2), (2, 3), use_bias=False),
    "transposed sparse": transposed(1, 2, "same"),
    "global mean": on(IMAGES, lambda k: [k.Conv2D(2, 2), k.GlobalAveragePooling2D(keepdims=True)]),
    "global max": on(IMAGES, lambda k: [k.Rescaling(0.5, -1), k.Conv2D(2, 2), k.GlobalMaxPool2D()]),
    "tagger": tagger,
    "translator": translator,
    "transformer": transformer,
    "imbalanced": imbalanced,
    "regularized": regularized,
    **{f"weighted {loss}": weighted(loss) for loss in ("mse", "huber", "hinge")},
    "weighted function": weighted(lopsided),
}

VECTORIZERS = {
    "plain": {},
    "short": {"max_tokens": 6, "output_sequence_length": 7},
    "pairs": {"ngrams": 2, "standardize": "lower"},
    "characters": {"split": "character", "standardize": None},
    "multi_hot": {"output_mode": "multi_hot", "max_tokens": 20, "pad_to_max_tokens": True},
    "count": {"output_mode": "count", "max_tokens": 5},
    "tf_idf": {"output_mode": "tf_idf", "max_tokens": 6},
}


def run(keras, name):
    """The results of a program from known weights, and those weights after an epoch of SGD."""
    model, x, y, how, options = PROGRAMS[name](keras)
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(0, 0.7, weight.shape) for weight in model.get_weights()])
    model.compile(keras.optimizers.SGD(learning_rate=0.5), **how)
    size = 25 if x is ROWS else 8
    results = {"outputs": model.predict(x, verbose=0)}
    results["scores"] = model.evaluate(x, y, size, verbose=0)
    history = model.fit(x, y, size, shuffle=False, verbose=0, **options).history
    results["history"] = [history[key] for key in sorted(history)]
    results["trained"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
    return {key: np.asarray(value, float) for key, value in results.items()}


def vectorize(keras, name):
    layer = keras.layers.TextVectorization(**VECTORIZERS[name])
    layer.adapt(TEXTS)
    results = np.asarray(layer(TEXTS + OTHER_TEXTS), float)
    return {"vocabulary": list(map(str, layer.get_vocabulary())), "outputs": results}
