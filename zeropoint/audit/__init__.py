"""The audited comparison of memory slots with a Transformer. docs/comparison.md has the method.

plan, arms -> studies (language, recall) and converted -> results
results -> checks -> verdicts -> tables -> report
"""

from zeropoint.audit.arms import Arm
from zeropoint.audit.comparison import compare
from zeropoint.audit.report import verify
from zeropoint.models.attention import Mixer

__all__ = ["Arm", "Mixer", "compare", "verify"]
