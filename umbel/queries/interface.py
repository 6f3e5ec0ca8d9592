"""`umbel.Query`, with which a user writes a method that sends something other than weights. See docs/own-query.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from torch import Tensor, nn

from umbel.algorithms.declarations import check_method_names
from umbel.common.config.catalog import Catalog, Plugin
from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError

if TYPE_CHECKING:
    from umbel.tasks import Data, Task

Tensors = dict[str, Tensor]
Disclosed = Literal["examples", "loss", "evaluation", "statistics"]


class QuerySite(ABC):
    """What a query's `answer` may use of a site.

    Attributes:
        name: The site's name.
        round: The round, from 1.
        task: The run's task.
        model: The global model or, for a query with `own_models`, the site's own model as its last round left it.
        state: Named tensors that you put here are here again in the site's next round. They count only if the server
            uses this answer, and they survive a restart.
        min_cell_size: The fewest patients that the site's policy wants behind any number, or 1 in a simulation. Umbel
            can't tell which patients are behind an entry of an answer, so the query must apply this limit itself.
    """

    name: str
    round: int
    task: "Task"
    model: nn.Module
    state: Tensors
    min_cell_size: int

    @property
    @abstractmethod
    def data(self) -> "Data":
        """The site's own training examples, with their labels and providers if the task gives any."""

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """Yield the site's training examples once, in order and without augmentation, on the model's device."""

    @abstractmethod
    def train(self, extra: Callable[[nn.Module, Any], Tensor] | None = None) -> dict[str, float]:
        """Train `model` in place for one round, as the experiment's `[train]` says, and return the training metrics.

        Args:
            extra: A function of the model and a batch, whose result is added to the task's loss, in the round's
                `train_loss` too.
        """


@dataclass(frozen=True, kw_only=True)
class QueryServer:
    """What a query's methods may use of the server.

    Attributes:
        round: The round, from 1.
        task: The run's task.
        model: The global model. Whatever `finish` leaves in it is the run's model after the round.
        sites: In `finish`, the names of the sites whose answers are in the total.
        metrics: Numbers that you put here go into the round's line of metrics.jsonl, as `query_NAME`.
    """

    round: int
    task: "Task"
    model: nn.Module
    sites: Sequence[str] = ()
    metrics: dict[str, float | Tensor] = field(default_factory=dict)


class Query(Plugin):
    """A method whose sites answer with named tensors that add up, in place of updates to the weights.

    In each round the server calls `ask`, each chosen site calls `answer`, and the server calls `finish` with the sum of
    the answers. Under secure aggregation the server sees that sum alone. A subclass's fields are its keys under
    `[query]`. A query keeps nothing on `self`. Umbel saves the server's state and each site's for a resume.

    Example:
        class MeanInput(umbel.Query):
            def parts(self, model):
                return {"sum": torch.zeros(8), "count": torch.zeros((), dtype=torch.int64)}

            def answer(self, question, site):
                return {"sum": sum(inputs.sum(0) for inputs, _ in site.batches()), "count": len(site.data)}

            def finish(self, state, total, server):
                return {"mean": total["sum"] / total["count"]}

    Attributes:
        own_models: Whether each site trains a model of its own, so that there is no global model and no weights travel.
        discloses: The kinds of fact that the answers reveal, named as in a site's `policy.figures`. A real site refuses
            the run unless its policy lets all of these leave.
    """

    own_models: ClassVar[bool] = False
    discloses: ClassVar[tuple[Disclosed, ...]] = ("statistics",)

    @abstractmethod
    def parts(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Declare what a site answers with, by returning a tensor of the right shape and type under each name.

        The values are ignored, and a type is float32, float64 or int64. An answer of other names or shapes is refused.

        Args:
            model: The task's model, from which shapes may be taken.
        """

    def start(self, server: QueryServer) -> Tensors:
        """Return the server's state before round 1, as named tensors.

        Args:
            server: The server's first round.
        """
        return {}

    def ask(self, state: Tensors, server: QueryServer) -> Tensors:
        """Return the named tensors that every site of the round is sent. By default they are the server's state.

        Args:
            state: The server's state.
            server: The server's round.
        """
        return state

    @abstractmethod
    def answer(self, question: Tensors, site: QuerySite) -> Mapping[str, Tensor | float]:
        """Return one site's part of the sum, with the names and shapes that `parts` declares.

        Args:
            question: What `ask` returned.
            site: The site's model, data and state.
        """

    @abstractmethod
    def finish(self, state: Tensors, total: Tensors, server: QueryServer) -> Tensors:
        """Return the server's next state. To change the global model, change `server.model` in place.

        Args:
            state: The server's state before the round.
            total: The sum of the sites' answers.
            server: The server's round.
        """


QUERIES: Catalog[Query] = Catalog(Query, "umbel.queries", key="name", modules=())


def query_of(config: SharedConfig) -> Query | None:
    """Return the user's query that takes the place of training in this run, or None if the run has none."""
    if not config.query:
        return None
    query = QUERIES.build(config.query, section="query")
    check_method_names(type(query), Query)
    if not query.discloses or not set(query.discloses) <= set(get_args(Disclosed)):
        problem = f"{type(query).__name__}.discloses must be a tuple with one or more of {get_args(Disclosed)}."
        raise UsageError(problem, code="bad-discloses")
    return query
