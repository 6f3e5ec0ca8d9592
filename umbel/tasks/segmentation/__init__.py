"""Medical segmentation with SAM."""

from umbel.tasks.segmentation.task import SegmentationTask

__all__ = ["SegmentationTask"]
