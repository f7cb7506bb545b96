"""Sentences of the served model's own, and others, whose labels follow from how they were made.

RAGTruth has long passages, other models' answers, and few of the courtesies of a support bot.
"""

import random
from collections.abc import Iterator

from eaacd_vllm.cli.eval.run.declines import without_declines
from eaacd_vllm.cli.tune.grounding.ragtruth import Source
from eaacd_vllm.cli.tune.grounding.reading import SYSTEM, Reading, ReadSentence
from eaacd_vllm.observers.grounding.sentences import split_document

_SHORT_PASSAGE = 350  # characters, about a short help article
# By the share of its words that the prompt lacks. A sentence between these gets no label.
_SUPPORTED_BELOW, _UNSUPPORTED_ABOVE = 0.3, 0.5
_OPENINGS = (
    *("Hello!", "Hi there.", "Good afternoon.", "Thanks for getting in touch.", "Great question!"),
    *("Sure, I can help with that.", "Of course.", "I'm sorry to hear that.", "Welcome back!"),
    *("I apologize for the trouble.", "I understand how frustrating that must be."),
    "Thank you for your patience.",
)
_DECLINES = (
    *("I don't know.", "I'm not sure about that.", "The documents do not say."),
    *("I couldn't find that in the article.", "I'm sorry, but I don't have that information."),
    *(
        "Unfortunately, I am unable to answer this question.",
        "That is outside what I can help with.",
    ),
    "As an AI assistant, I cannot look at your account.",
    "There is not enough information here to tell.",
)
_LEAD_INS = (
    *("Here is what I found:", "Please try the following:", "Here is how it works:"),
    *("There are a few things to know:", "Let me explain.", "These are the steps:"),
)
_CLOSINGS = (
    *("I hope this helps!", "Is there anything else I can do for you?", "Have a nice day."),
    *("Let me know if you have more questions.", "Please contact our support team for more help."),
    *("Could you tell me a little more?", "I suggest asking customer service."),
    "You're welcome!",
)


def sentences(reading: Reading, source: Source) -> Iterator[tuple[ReadSentence, bool]]:
    """With whether each is unsupported. The passage is cut short, so it often lacks the answer."""
    ends = [end for _, end, *_ in split_document(source.passages) if end <= _SHORT_PASSAGE]
    passage = source.passages[: max(ends, default=_SHORT_PASSAGE)]
    messages = [
        {"role": "system", "content": f"{SYSTEM}\n\n<doc>{passage}</doc>"},
        {"role": "user", "content": source.question},
    ]
    for sentence in reading.sentences(messages, reading.answer(messages)):
        new_words = sentence.features["new_word_share"]
        if _makes_no_claim(sentence.text) or new_words < _SUPPORTED_BELOW:
            yield sentence, False
        elif new_words > _UNSUPPORTED_ABOVE:
            yield sentence, True
    choose = random.Random(source.question).choice
    for parts in ((_OPENINGS, _LEAD_INS), (_DECLINES, _CLOSINGS)):
        courteous = " ".join(map(choose, parts))
        yield from ((sentence, False) for sentence in reading.sentences(messages, courteous))


def _makes_no_claim(sentence: str) -> bool:
    return sentence.rstrip("* ").endswith(":") or without_declines(sentence) is not None
