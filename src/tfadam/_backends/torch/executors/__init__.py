"""The ways to update tensors on an accelerator, and the trial that each must pass."""
