"""The models that are served. All are loaded at the start: a request can only name one."""

from collections.abc import Mapping
from typing import Any, TypeVar

from zeropoint.api.bert import Bert
from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.pretrained import Pretrained
from zeropoint.base.errors import listing
from zeropoint.inference.engine import Engine
from zeropoint.server.errors import Refusal
from zeropoint.server.fields import Fields

USUAL_NEW_TOKENS = 2048  # The engine plans its memory for each request's limit.

Model = TypeVar("Model", ZeroPoint, Bert)


class Models:
    """Models by name. One that has a name in `bases` shares that model's weights and engine."""

    def __init__(
        self,
        models: Mapping[str, Pretrained],
        bases: Mapping[str, ZeroPoint] | None = None,
        batch_size: int | None = None,
        cache_dtype: str | None = None,
    ) -> None:
        self.by_name = dict(models)
        self.engines: dict[str, Engine] = {}
        shared: dict[int, Engine] = {}
        for name, model in models.items():
            model._require_tokenizer()
            if isinstance(model, ZeroPoint):
                base = (bases or {}).get(name, model)
                if id(base) not in shared:
                    shared[id(base)] = base._engine(batch_size, cache_dtype)
                self.engines[name] = shared[id(base)]
                model.generation_config = {
                    "max_new_tokens": USUAL_NEW_TOKENS,
                    **model.generation_config,
                }

    def warm_up(self) -> None:
        """Compile the kernels now, so that the first client doesn't wait for that."""
        for name, model in self.by_name.items():
            if isinstance(model, ZeroPoint):
                for rows in 1, 2:
                    prompt = [0] * min(20 * rows, (model.context or 64) // 2)
                    options: Any = {"max_new_tokens": 4, "min_new_tokens": 4}
                    requests = [model._reply(prompt, options).request for _ in range(rows)]
                    for _ in self.engines[name].run(requests):
                        pass

    def named(self, name: str) -> Pretrained:
        if name not in self.by_name:
            message = f"No model is named {name!r:.80}. This server has {listing(self.by_name)}."
            raise Refusal(message, 404, param="model", code="model_not_found")
        return self.by_name[name]

    def asked_for(self, fields: Fields, kind: type[Model]) -> Model:
        """The model that a request names, which must be of this kind."""
        if not isinstance(model := self.named(fields.text("model")), kind):
            wanted = "a language model" if kind is ZeroPoint else "an encoder"
            fields.refuse("model", f"this route needs {wanted}")
        return model
