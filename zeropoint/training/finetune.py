"""A run on a user's data, for `finetune` and `train`."""

from zeropoint.training.memory import Footprint
from zeropoint.training.output import Output
from zeropoint.training.run import Rows, Task
from zeropoint.training.run import run_training as finetune

__all__ = ["Footprint", "Output", "Rows", "Task", "finetune"]
