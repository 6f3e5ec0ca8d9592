"""A model's tensors: their layout, their device and their optimiser."""
