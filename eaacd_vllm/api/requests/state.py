"""All that the API process knows of one prompt, from its rendering to its reply."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from eaacd_vllm.messages import Admitted, Span
from eaacd_vllm.observers.base import Asked, Observer
from eaacd_vllm.options import MARKS
from eaacd_vllm.upstream.parsers import RouteParser

_KEY = "eaacd_request"


class Explained:
    """A base of the explain route's bodies. No client can send that type to another route."""


class Step(NamedTuple):
    tokens: Sequence[int]
    numbers: dict[str, NDArray]  # by observer


@dataclass(eq=False)
class ApiRequest:
    """It travels on vLLM's rendered prompt, and each stage fills in its own fields."""

    # Rendering.
    body: Any = None  # the route's request; None offline
    messages: Sequence[Mapping[str, Any]] = ()  # of a chat, as Chat Completions has them
    lost: Literal["head", "tail"] | None = None  # what `truncate_prompt_tokens` may have cut off
    read_back: Span | None = None  # prompt tokens to observe, in place of generated ones

    # Admission.
    asked: Asked | None = None  # what the observers get; None until it is admitted
    observers: Sequence[Observer] = ()  # those that want it
    parser: RouteParser | None = None  # without one, all of an answer is content
    tokenizer: Any = None

    # The engine. The last two are by choice.
    streams: bool = False  # its caller wants deltas, not the whole answer
    may_get_deltas: bool = False  # so that a whole answer can be read as it grows; not offline
    engine_request: Any = None  # vLLM's `EngineCoreRequest`
    engine_ids: dict[int, str] = field(default_factory=dict)
    steps: dict[int, list[Step]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def on(cls, prompt: Any) -> "ApiRequest":
        """The one that this prompt carries, which is new if it had none."""
        return prompt.setdefault(_KEY, cls()) if isinstance(prompt, dict) else cls()

    @classmethod
    def taken_from(cls, prompt: Any) -> "ApiRequest":
        """The same, as the prompt enters the engine. No other request will share it."""
        return prompt.pop(_KEY, cls()) if isinstance(prompt, dict) else cls()

    def for_workers(self) -> Admitted:
        """They read no passage's text, so they get only its tokens' places."""
        assert self.asked is not None
        options = self.asked.options
        traced = options.declaration.traced if self.explained else {}
        return Admitted(
            options=options.model_copy(update=dict.fromkeys(MARKS) | dict(traced)),
            observers=[observer.name for observer in self.observers],
            marked=[*self.asked.marked],
            read_back=self.read_back,
        )

    @property
    def explained(self) -> bool:
        return isinstance(self.body, Explained)

    @property
    def reads_text(self) -> bool:
        return any(observer.reads_text for observer in self.observers)
