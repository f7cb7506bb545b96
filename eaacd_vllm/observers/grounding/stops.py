"""Finds where a sentence ends inside a line that may still be growing.

sentencex knows the abbreviations. It is asked about one full stop at a time, and sees the word
after it. Each answer rests on text that has already come, so chunking changes none.
"""

import regex
import sentencex

_BEHIND, _AHEAD = 80, 300  # the most characters that are read on each side of a stop
_HARDEST_WORD = "Oktober"  # no capitalised word is less likely to start a sentence

# A model's own reference to a source: [1], [^2], [doc3](url), (Source: faq), or LibreChat's anchor.
CITATION = (
    r"(?:\[{1,2}(?:(?:[A-Za-z]{1,12}[ :_-]{0,2})?\d[\d ,;–-]{0,40}+"
    r"|(?i:\^|source|doc\b|ref\b|cite)[^\]]{0,80}+)\]{1,2}(?:\([^()]{0,200}+\))?"
    r"|\([Ss]ources?\b[^()]{0,200}+\)|【[^】]{1,80}+】|<sup>[^<\s]{1,12}</sup>"
    r"|(?:\\ue20\d|[\ue200-\ue206])[A-Za-z0-9]{0,40}+|[⁰¹²³⁴-⁹]++(?!\w))"
)
_STOP = r"[\p{Sentence_Terminal}…]"
# Not the dot inside a number, an address or a file's name. A "|" may show a table's header, and a
# space may come before an item of a list that is written on one line.
_CANDIDATE = regex.compile(rf"(?![.!?][A-Za-z0-9]){_STOP}|\|| (?=[\d•⁃]|\Z)")
_ITEM = regex.compile(r"(?:[•⁃] ?\d{1,2}\.|\d{1,2}\.?\)) \p{Lu}")
# Closing quotes, brackets, emphasis and citations belong to the sentence before them. While the
# next word or a citation is unfinished, the match runs to the end of the text. The gap is
# whatever `str.strip` takes for space.
_ENDING = regex.compile(
    rf"(?P<stop>(?:{_STOP}| \.(?![\w/]))++)"
    r"(?P<closing>(?:[\p{Pe}\p{Pf}\"'*_`~]|“(?!\w)|</\w{1,12}>"
    rf"|(?:,(?= ?\[))? ?{CITATION}{_STOP}?)*+)(?P<gap>[\s\x1c-\x1f]*+)"
    r"(?:(?:, ?|(?:, ?)?\[[^\]]*+|【[^】]*+|(?:(?<=\])\(|\([Ss]ource)[^()]*+)\Z)?"
    r"(?P<next>\p{Lo}|\S{0,24}+)"
)
_NUMBERING = regex.compile(r"[#>*+_•⁃\s-]*+(?:\d{1,3}(?:\.\d{1,3})*|\p{Latin}|[ivx]{2,4})\.\)?")
_GOES_ON = regex.compile(r"[\p{Terminal_Punctuation}\p{Pe}|]")
_WORD = regex.compile(r"[\p{L}\p{N}]++\.?")
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{M}\p{N}]*+(?=\.\Z)")
_FOREIGN = regex.compile(r"(?![A-Za-z])\p{L}")
_UNSAFE = regex.compile(r"[\s\p{Cc}\p{Cs}]++")  # sentencex panics on a space of several bytes


def find_end(
    text: str, start: int, at: int, limit: int, is_whole: bool, past_bars: bool
) -> tuple[int | None, int]:
    """Where the sentence at `start` ends, if before `limit`, and where the next one starts.

    Otherwise None, and where to search next. The search begins at `at`, and halts at a "|" unless
    `past_bars`. With `is_whole`, `limit` is the end of the line; otherwise more of it may come.
    """
    while found := _CANDIDATE.search(text, at, limit):
        at = found.start()
        if found[0] == "|":
            if not past_bars:
                return None, at
            at += 1
        elif found[0] == " ":
            if _ITEM.match(text, start, at) or text[start - 2 : start] == ") ":
                if _ITEM.match(text, at + 1, limit):  # "1) Open it 2) Close it"
                    return at, at + 1
                if not is_whole and limit - at < 9:
                    return None, at
            at += 1
        else:
            ending = _ENDING.match(text, at, min(at + _AHEAD, limit))
            # Most stops end a sentence before any capital, so need not wait for the whole word.
            is_simple = len(ending["stop"]) == 1 and ending["next"][:1].isupper()
            if not (is_simple and _ends_sentence(text, start, ending, _HARDEST_WORD)):
                if not is_whole and ending.end() == limit:
                    return None, at
                if not (ending["next"] and _ends_sentence(text, start, ending, ending["next"])):
                    at = ending.end("closing")
                    continue
            return ending.end("closing"), ending.start("next")
    return None, max(at, limit)


def _ends_sentence(text: str, start: int, ending: regex.Match, following: str) -> bool:
    stop, end = ending["stop"], ending.end("stop")
    before = text[max(start, ending.start() - _BEHIND) : end]
    if _GOES_ON.match(following) or before.endswith(("[...", "[…")):
        return False
    if end - start < _BEHIND and _NUMBERING.fullmatch(before):
        return False
    if not stop.isascii() and "…" not in stop:  # other scripts' stops end no abbreviations
        return not (stop == "．" and following[0].isdigit())
    if not ending["gap"] and following[0].isascii():
        return False
    if following[0].islower() and (ending["closing"] or stop != "."):
        return ending["closing"].endswith("]")  # otherwise as in: "Why?" she asked
    word = _WORD.search(following)
    return _breaks_before(_UNSAFE.sub(" ", before.replace("*", "")), word[0] if word else "The")


def _breaks_before(before: str, word: str) -> bool:
    """sentencex ends a sentence at an abbreviation only before a common opening word, like "The".

    Nothing says what language the text is in, so other languages' abbreviations count too.
    """
    last = found[0] if (found := _LAST_WORD.search(before)) else ""
    if last and (word in ("A", "I") or last.lower() in ("no", "ok", "etc") and word[0].isupper()):
        word = "The"
    if last.lower() == "approx" and not word[0].isupper():
        return False
    if not _breaks("en", before, word):
        return False
    if len(last) < 2 and last.isascii() and not last.isdigit() or _breaks("en", "Inc.", word):
        return True
    if last.isdigit():  # "am 5. Oktober"
        return not word.istitle() or _breaks("de", before, word)
    # Some lists hold words that end English sentences, such as "Pro" and "kg".
    languages = ("de", "pt", "es", "fr", "ru") if _FOREIGN.search(before + word) else ("de", "pt")
    return all(_breaks(language, before, "X") for language in languages)


def _breaks(language: str, before: str, word: str) -> bool:
    try:
        return sentencex.segment(language, f"{before} {word}")[-1].strip() == word
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in Rust is no Exception, and would stop the server
        return True
