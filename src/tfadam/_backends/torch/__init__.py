"""Steps over torch's tensors. A `Planner` makes a `GroupStep`, and `step.take` runs it."""
