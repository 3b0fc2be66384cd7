"""Record what Keras gives for the programs in tests/keras/programs.py.

    pip install keras==3.12.0 tensorflow-cpu
    python -m scripts.record_keras_references

Keras's TextVectorization needs TensorFlow, whatever the backend. In Keras 3.16, a recurrent layer
drops its input's mask.
"""

import json
from pathlib import Path

import keras

from tests.keras import programs

FILE = Path(programs.__file__).with_name("recorded.json")


def main() -> None:
    keras.config.disable_interactive_logging()
    results = {name: programs.run(keras, name) for name in programs.PROGRAMS}
    results |= {name: programs.vectorize(keras, name) for name in programs.VECTORIZERS}
    lines = [f' "made by": "Keras {keras.__version__} on {keras.backend.backend()}"']
    for name, result in results.items():
        lines.append(f' "{name}": {json.dumps(result, default=lambda x: x.round(6).tolist())}')
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
