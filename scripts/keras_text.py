"""A Keras program, but for its imports: a masked bidirectional LSTM that classifies text.

    python scripts/keras_text.py TRAIN.csv TEST.csv

The files have the columns `text` and `category`, as those of Banking77 do.
"""

import csv
import sys

import numpy as np

from zeropoint import keras
from zeropoint.keras import layers


def read(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


train_texts, train_names = read(sys.argv[1])
test_texts, test_names = read(sys.argv[2])
classes, y_train, counts = np.unique(train_names, return_inverse=True, return_counts=True)
y_test = np.searchsorted(classes, test_names)

vectorizer = layers.TextVectorization(max_tokens=5000, output_sequence_length=40)
vectorizer.adapt(train_texts)

inputs = keras.Input(shape=(1,), dtype="string")
x = vectorizer(inputs)
x = layers.Embedding(vectorizer.vocabulary_size(), 64, mask_zero=True)(x)
x = layers.Bidirectional(layers.LSTM(64, return_sequences=True, dropout=0.2))(x)
x = layers.GlobalAveragePooling1D()(x)
x = layers.Dropout(0.3)(x)
outputs = layers.Dense(
    len(classes), activation="softmax", kernel_regularizer=keras.regularizers.l2(1e-5)
)(x)
model = keras.Model(inputs, outputs)
model.summary()

model.compile(
    optimizer=keras.optimizers.Adam(learning_rate=5e-3),
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
)
model.fit(
    np.array(train_texts, dtype=object),
    y_train,
    batch_size=64,
    epochs=8,
    class_weight=dict(enumerate(counts.mean() / counts)),
    verbose=2,
)
loss, accuracy = model.evaluate(np.array(test_texts, dtype=object), y_test, verbose=0)
print(f"Test accuracy: {accuracy:.3f}")

model.save("intents.keras")
model = keras.models.load_model("intents.keras")
question = np.array(["My new card still has not arrived"], dtype=object)
print(classes[model.predict(question, verbose=0).argmax()])
