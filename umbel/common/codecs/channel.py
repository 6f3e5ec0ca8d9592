"""One direction of the link between the server and the sites."""

from collections.abc import Sequence

from torch import Tensor, nn

from umbel.common.codecs.base import Codec, CodecContext, RoundTrips, SyntheticShape, encode_to_bytes
from umbel.common.codecs.dense import Dense
from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.config.schema import LinkConfig
from umbel.common.errors import ReadOnly, UsageError
from umbel.common.model.layout import Layout, Weights
from umbel.common.seeding import Part, torch_generator

_NO_STATE = ReadOnly({}, "A codec has state only in `encode`, and only with keeps_state = True.")


class Channel:
    """A codec bound to one model and one direction of traffic. It builds the codec's contexts and checks its output."""

    def __init__(
        self,
        codec: Codec,
        link: LinkConfig,
        *,
        model: nn.Module,
        layout: Layout,
        synthetic: SyntheticShape | None,
        seed: int,
    ) -> None:
        self.codec = codec
        self.feeds_back = codec.feeds_back(link)
        self.is_dense = type(codec) is Dense
        self.needs_bytes = type(codec).round_trips is Codec.round_trips  # it has no other way to say what it decodes to
        self._model = model
        self._layout = layout
        self._synthetic = synthetic
        self._seed = seed
        self._guard = AttributeGuard(codec, "Set keeps_state = True, and keep it as tensors in context.state.")

    def context(
        self, reference: Weights, *purpose: Part, number: int, site: str = "", state: dict[str, Tensor] | None = None
    ) -> CodecContext:
        """Build the `CodecContext`, with the model's layout and weights, that the codec needs for one message.

        `purpose` seeds the encoder's random generator. The encoder may change `state` only if the codec sets
        `keeps_state`.
        """
        writable = state is not None and self.codec.keeps_state
        return CodecContext(
            layout=self._layout,
            model=self._model,
            reference=reference,
            synthetic=self._synthetic,
            generator=torch_generator(self._seed, *purpose),
            seed=self._seed,
            round=number,
            site=site,
            state=state if writable else _NO_STATE,
        )

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        """Encode an update, and check that the codec, maybe a user's, returns bytes and keeps no hidden state."""
        message = encode_to_bytes(self.codec, update, context)
        self._check_state([context])
        return message

    def round_trips(self, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
        """Return what each row of `updates` decodes to and the size of its message, with the checks of `encode`.

        The caller checks that the rows are finite. A codec that can't read its own message raises `WireError`.
        """
        result = self.codec.round_trips(updates, contexts)
        self._check_state(contexts)
        match result:
            case (Tensor() as decoded, list() as sizes) if (decoded.shape, decoded.dtype, decoded.device) == (
                updates.shape,
                self._layout.dtype,
                updates.device,
            ) and [type(size) for size in sizes] == [int] * len(updates):
                return RoundTrips(decoded, sizes)
        raise UsageError(
            f"{type(self.codec).__name__}.round_trips must return a matrix with the shape, dtype and device of the "
            "updates, and a list with an int for each row.",
            code="bad-round-trips",
        )

    def _check_state(self, contexts: Sequence[CodecContext]) -> None:
        for context in contexts:
            if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in context.state.items()):
                name = type(self.codec).__name__
                raise UsageError(f"{name}.encode must keep only named tensors in context.state.", code="bad-state")
        self._guard.check()
