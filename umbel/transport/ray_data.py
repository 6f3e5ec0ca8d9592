"""Checking that a Ray node has the server's training data, since each worker deals the examples to the sites itself."""

from umbel.common.config.catalog import import_from
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.model.layout import digest
from umbel.tasks.base import Data
from umbel.tasks.context import Loaded, build_task
from umbel.tasks.splits.labels import as_array
from umbel.tasks.splits.on_demand import some_training_data


def data_digest(data: Data) -> bytes:
    """Return a digest of the number of examples, and of their classes, sites and providers in order.

    The examples themselves and floating-point columns are left out, since two machines may round them differently.
    """
    columns = [as_array(column) for column in (data.labels, data.sites, data.providers) if column is not None]
    texts = ["\0".join(map(str, column.tolist())) for column in columns if column.dtype.kind != "f"]
    return digest(text.encode(errors="surrogatepass") for text in (str(len(data)), *texts))


def load_same_data(config: Config, expected: bytes) -> Loaded:
    """Load the training data in a worker, and raise unless its `data_digest` is `expected`."""
    import_from(config.import_path)
    loaded: Loaded = {}
    if data_digest(some_training_data(build_task(config), config, loaded) or Data([])) != expected:
        raise UsageError(
            "It loads other training examples than the server, or loads them in another order. Give every node the "
            "same data, and sort the files that the task lists.",
            code="data-differs",
        )
    return loaded
