"""`zeropoint quantize`: rounding a decoder's weights with the help of text. docs/quantization.md
describes the method.

rounding (one matrix) -> blocks (one block's projections) -> run (the model, and what was lost).
"""
