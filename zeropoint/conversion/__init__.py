"""Turning a pretrained Llama into a slot model. docs/slots.md describes the method.

texts (calibration sequences) -> observer (what the original attends to) -> fitting and budgets ->
assembly. run joins them, and progress lets it resume.
"""

from zeropoint.conversion.assembly import assemble, save_parameters, with_settings
from zeropoint.conversion.run import (
    Conversion,
    Plan,
    convert,
    equal_window,
    second_half_loss,
)

__all__ = [
    "Conversion",
    "Plan",
    "assemble",
    "convert",
    "equal_window",
    "save_parameters",
    "second_half_loss",
    "with_settings",
]
