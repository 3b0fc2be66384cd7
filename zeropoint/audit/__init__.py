"""The audited comparison of memory slots with a Transformer. docs/comparison.md has the method.

plan, arms -> studies (language, recall) and converted (haystacks, wordings) -> results
results -> checks -> verdicts -> tables -> converted_report (or passkey_report) -> report
"""

from zeropoint.audit.arms import Arm
from zeropoint.audit.comparison import compare
from zeropoint.audit.report import verify
from zeropoint.models.attention import Mixer

__all__ = ["Arm", "Mixer", "compare", "verify"]
