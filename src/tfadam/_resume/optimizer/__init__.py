"""What trained the weights: the settings, the clipping, the penalties, and any other optimizer."""
