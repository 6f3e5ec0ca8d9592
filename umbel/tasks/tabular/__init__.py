"""Tables: classification, regression and Cox survival."""

from umbel.tasks.tabular.task import TabularTask

__all__ = ["TabularTask"]
