"""nibble finetunes language models with QLoRA. The `nibble` command comes with this package.

This is the client of a server's training API, which docs/guides/training-api.md describes.
"""

from ._errors import Error
from ._futures import Future
from ._sampling import SamplingClient
from ._service import ServiceClient, connect
from ._tokenizer import Tokenizer
from ._training import TrainingClient
from ._types import AdamParams, Datum, LearnerInfo, LossResult, Sample, SavedState, StepResult

__all__ = [
    "AdamParams",
    "Datum",
    "Error",
    "Future",
    "LearnerInfo",
    "LossResult",
    "Sample",
    "SamplingClient",
    "SavedState",
    "ServiceClient",
    "StepResult",
    "Tokenizer",
    "TrainingClient",
    "connect",
]
