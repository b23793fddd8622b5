"""The preset `quick` on MNIST-CIFAR, which several studies train at the same seeds."""

from .study import Part

SETTINGS = dict(dataset="mnist-cifar")
PART = Part(SETTINGS, range(10))
