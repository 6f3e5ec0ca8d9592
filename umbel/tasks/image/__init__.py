"""Image classification."""

from umbel.tasks.image.task import ImageTask

__all__ = ["ImageTask"]
