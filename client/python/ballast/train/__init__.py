"""For use inside a training script. It needs only PyTorch; docs/scripts.md is the guide.

The callback for transformers' Trainer is in `ballast.train.callback`.
"""

from ballast.train._batches import Batch
from ballast.train._errors import CheckpointError, DivergedError, SetupError, Stopped
from ballast.train._run import Run
from ballast.train._stepper import Step

__all__ = ["Batch", "CheckpointError", "DivergedError", "Run", "SetupError", "Step", "Stopped"]
