"""JAX's part of resuming: describing and tracing a model, and filling it. It loads only when it is called."""
