"""Running a torch model without changing it: to record its pass, and to try it in training."""
