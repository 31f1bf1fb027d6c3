"""From stored tensors to a model's parameters, and the layouts between them. It knows no framework.

Both sides are first described as `layers.Layer`s, in Keras's terms. `pairs` decides which layer is which,
`links` turns each pair into copies of tensors, and `run` adds the optimizer's state and settings.
"""
