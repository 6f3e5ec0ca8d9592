"""Medical segmentation with a U-Net or with SAM."""

from umbel.tasks.segmentation.task import SegmentationTask

__all__ = ["SegmentationTask"]
