"""Question answering on scanned documents, with VT5."""

from umbel.tasks.docvqa.exported import load
from umbel.tasks.docvqa.task import DocVqaTask

__all__ = ["DocVqaTask", "load"]
