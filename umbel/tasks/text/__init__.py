"""Next-word prediction."""

from umbel.tasks.text.task import TextTask

__all__ = ["TextTask"]
