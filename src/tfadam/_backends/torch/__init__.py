"""Steps over torch's tensors. `dispatch` chooses between the CPU kernel, tensor operations and device kernels."""
