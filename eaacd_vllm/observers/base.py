"""What an observer is. Shapes: R rows, D hidden size, V vocabulary, W numbers for each row.

In the worker, `watch` and `numbers` turn each logits row into a few numbers. In the API process,
a `Reader` folds one answer's numbers into the fields of its reply.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.messages import Span
from eaacd_vllm.options import Options, ServerOptions

Numbers = Tensor | Sequence[Tensor]  # [R, W], or several side by side, each on the device or host


@dataclass(frozen=True)
class ObserverSetup:
    """The server that an observer is built for, once in each process."""

    server: ServerOptions
    files: Mapping[str, Any]  # what each offered observer's `load` returned, by its name
    checkpoint: str
    served_name: str  # the `model_name` of metrics
    layers: int
    hidden_size: int
    fingerprint: Callable[[], str]  # of the weights; slow, and may raise `UserError`


@dataclass(frozen=True, eq=False)
class Asked:
    """A request, as an observer knows it. All of its answers' readers get the same one."""

    options: Options
    prompt: Sequence[int]
    temperature: float = 0.0
    truncates: bool = False  # whether it samples with top-k, top-p or min-p
    only_scores: bool = False  # it wants its prompt's log-probabilities, and at most one token
    explained: bool = False  # it came by the explain route
    messages: Sequence[Mapping[str, Any]] = ()  # of a chat, as Chat Completions has them
    documents: Sequence[Mapping[str, str]] = ()
    marked: Sequence[Span] = ()  # its passages' tokens, if an observer `reads_passages`
    passages: Sequence[Mapping[str, str]] = ()  # those of tags and token spans, as documents
    structured: bool = False  # a grammar shapes its content
    parses_reasoning: bool = False  # its route takes reasoning out of the content
    is_written: bool = False  # its answer is given, and not generated
    text_of: Callable[[Sequence[int]], str] = str  # spells tokens, such as the prompt's
    adapter: str | None = None  # the name of its LoRA adapter

    @property
    def is_traffic(self) -> bool:
        """Whether the answer goes to a user, and so may be held back and is counted."""
        return not (self.explained or self.only_scores or self.is_written)


class Residuals(Protocol):
    """R rows of a forward pass."""

    def residual(self, layer: int) -> Tensor:
        """[R, D]: a copy of the residual stream after this many decoder layers."""


class Watched(Residuals, Protocol):
    """R rows that are about to be sampled. The step overwrites these tensors: keep only copies."""

    options: Sequence[Options]
    length: int  # more than any row's position
    skipped: bool  # their method was not run, since its result was certain

    @property
    def plain(self) -> Tensor:
        """[R, V]: the model's own logits."""

    @property
    def logits(self) -> Tensor:
        """[R, V]: the method's, after its cut-off."""

    def copy_of_plain(self) -> Tensor:
        """`plain`, in memory of its own."""

    def signal(self, name: str) -> Tensor | None:
        """[R, ...] from `Contrast.signals`, if the method gave it. Skipped rows have `lambda`."""


class Sampled(Protocol):
    """The same rows, once vLLM has sampled them."""

    is_plain: bool  # whether it sampled from the model's own logits, with no token banned

    @property
    def tokens(self) -> Tensor:
        """[R]"""

    def scores(self, logits: Tensor | None = None) -> Tensor:
        """[R, 3]: the token's log-probability, λ, and whether another token is on top. Under
        `logits` [R, V], or by default under those that it was sampled from."""


class Ending(NamedTuple):
    """How an answer ended, if it was not interrupted."""

    only_calls_tools: Callable[[], bool]  # parses the answer as its route will
    calls_tools: bool = False  # known only if an observer `reads_text`


class Reader:
    """One answer's result so far. It runs in the server's event loop, so it must be quick, and
    leave slow work to futures. If it raises, its request fails."""

    holds = False  # while true, a stream's text is held back
    edits = False  # content leaves only once it is `settled`, and without what is `dropped`
    dropped: Sequence[Span] = ()  # in the content, in order
    declines = False  # once true, generation stops, and `finish` must return a text
    closing = ""  # once it has finished: what to append to the content

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        """One step's tokens, and their numbers [tokens, W] unless the observer has none."""

    def add_text(self, tokens: range, text: str) -> None:
        """If the observer `reads_text`: the next part of the content, and the places in the answer
        of the tokens that spell it. Reasoning and tool calls are not content."""

    def add_break(self) -> None:
        """The content so far was a message of its own, such as the words before a tool call."""

    def end_text(self) -> None:
        """No more content will come."""

    def advance(self) -> Future | None:
        """Takes in the results that are ready, and returns one that it still waits for. It is
        called again when that is done, and an answer ends only once it waits for nothing."""
        return None

    def settled(self) -> int:
        """If it `edits`: the length of the content from which it will drop no more."""
        return 0

    def fields(self) -> dict[str, Any]:
        """What to add to the reply, as JSON values."""
        return {}

    def finish(self, ending: Ending) -> str | None:
        """The text that replaces the answer, if it is declined."""
        return None

    def withdraw(self) -> None:
        """The answer will not reach the client, so its fields must not quote it."""


class Observer:
    """The defaults suit one with a single option, which switches it on."""

    needs_contrast = False  # it reads a method's signals or logits, so its rows never skip
    reads_passages = False
    reads_text = False  # its readers get `add_text`
    logits_copies = 0  # of the whole batch's logits, which start-up sets memory aside for

    def __init__(self, name: str, setup: ObserverSetup) -> None:
        self.name, self.setup = name, setup

    @classmethod
    def load(cls, server: ServerOptions) -> Any:
        """Read any file, once, into JSON values that every process gets in `setup.files`."""
        return None

    def residual_layers(self) -> Sequence[int]:
        """Every layer that it may pass to `Watched.residual`."""
        return ()

    def check_server(self) -> None:
        """Raise `UserError` if it cannot work with this model and these defaults."""

    def gpu_bytes(self) -> int:
        """What it takes of a GPU in each API process, which start-up sets aside."""
        return 0

    def start(self, device: str) -> None:
        """Load what its readers need, on "cpu" or "cuda". Called once in each API process."""

    def describe(self) -> dict[str, Any]:
        """What `GET /v1/decoding` says of it."""
        return {}

    def wants(self, options: Options, explained: bool) -> bool:
        return getattr(options, self.name) != "off"

    def default_temperature(self, options: Options) -> float | None:
        """For a request that gives none. None leaves it to vLLM."""
        return None

    def check(self, asked: Asked) -> None:
        """Raise `UserError` or `Unavailable` to refuse a request that it wants."""

    def may_hold(self, asked: Asked) -> bool:
        """Whether this request's reader `holds` or `edits`."""
        return False

    def has_numbers(self, options: Options) -> bool:
        """False where the reader needs only the tokens, so the worker has nothing to do."""
        return True

    def watch(self, rows: Watched) -> Any:
        """What `numbers` needs from before sampling. It must not wait for the device."""
        raise NotImplementedError

    def numbers(self, kept: Any, sampled: Sampled) -> Numbers:
        """From what `watch` returned, which by default is the numbers themselves."""
        return kept

    def reader(self, asked: Asked) -> Reader:
        """A whole answer whose text is read may get two, of which only one will `finish`."""
        raise NotImplementedError

    def forget(self, asked: Asked) -> None:
        """The request has ended, or its client has gone."""


async def read_written(reader: Reader, pieces: Sequence[tuple[range, str]]) -> str | None:
    """Takes a reader through an answer that is already written, and returns what `finish` does."""

    def show() -> None:
        for tokens, text in pieces:
            reader.add_text(tokens, text)
        reader.end_text()

    await asyncio.to_thread(show)  # the text may be long
    while future := reader.advance():
        await asyncio.wait([asyncio.wrap_future(future)])
    return reader.finish(Ending(lambda: False))


def normed_residual(rows: Residuals, layer: int) -> Tensor:
    """[R, D], float32: the stream as a linear probe reads it."""
    stream = rows.residual(layer).float()
    return F.rms_norm(stream, stream.shape[1:], eps=1e-6)
