"""Tasks: a model, its data and its loss. Each subpackage that defines a named `Task` registers it."""

from umbel.common.config.catalog import Catalog
from umbel.tasks.base import Data, Task
from umbel.tasks.script import ScriptTask
from umbel.tasks.tables.task import TableTask

TASKS: Catalog[Task] = Catalog(Task, __name__, key="name")

__all__ = ["TASKS", "Data", "ScriptTask", "TableTask", "Task"]
