"""`umbel.Query`, with which a user writes a method that sends something other than weights. See docs/own-query.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import Tensor, nn

from umbel.common.config.catalog import Catalog, Plugin
from umbel.common.config.schema import SharedConfig

if TYPE_CHECKING:
    from umbel.tasks import Data, Task

Tensors = dict[str, Tensor]


class QuerySite(ABC):
    """What a query's `answer` may use of a site.

    Attributes:
        name: The site's name.
        round: The round, from 1.
        task: The run's task.
        model: The global model or, for a query with `own_models`, the site's own as it left it in its last round.
        state: Named tensors that you put here are here again in the site's next round. They count only if the server
            uses this answer, and they survive a restart.
        min_cell_size: The fewest patients that the site's policy wants behind any number. It is 1 in a simulation.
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
            extra: A function of the model and a batch, whose result is added to the task's loss.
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
    `[query]`. It keeps nothing on itself: Umbel saves the server's state and each site's, and rolls them back.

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
        discloses: What the answers tell, in the words of `policy.figures`. A real site whose policy doesn't let all
            of that leave refuses the run.
    """

    own_models: ClassVar[bool] = False
    discloses: ClassVar[tuple[Literal["examples", "loss", "evaluation", "statistics"], ...]] = ("statistics",)

    @abstractmethod
    def parts(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Declare a site's answer: return tensors with its names, shapes and types. Nothing else can leave a site.

        Args:
            model: The task's model, from which shapes may be taken. A type is float32, float64 or int64.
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
    """Return the user's query that takes the place of training in this run, if it has one."""
    return QUERIES.build(config.query, section="query") if config.query else None
