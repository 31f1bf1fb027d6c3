"""From stored tensors to a model's parameters, and the layouts between them. It knows no framework.

A front end describes its model as `layers.Layer`s and a `port.ForwardPass`. `proof` pairs them with the stored layers
by numbers, `match` pairs what is left where that is forced, and `run` adds the optimizer's state and settings.
"""
