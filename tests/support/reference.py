"""docs/reference/methods.md, word for word: transformers, SciPy, float64 and whole logit vectors.

It imports nothing from the product.
"""

import math
import threading
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from tests.support.reference_model import ReferenceModel

DEFAULTS = {
    "decoding": "eaacd",
    "eaacd_shadow": "query",
    "eaacd_groups": 3,
    "eaacd_beta": 3.0,
    "eaacd_threshold": None,
    "eaacd_flatten": "on",  # as `auto` is for greedy tokens and prompt scores
    "eaacd_gates": "group",
    "eaacd_experts": "all",
    "eaacd_reliability": "full",
    "eaacd_min_lambda": 0,
    "cad_alpha": 0.5,
    "cad_shadow": "query",
    "cd_temperature": 0.5,
    "dola_layers": "low",
    "end_lambda": 1.0,
    "scmoe_beta": 0.5,
    "scmoe_rank": 2,
}
PLAUSIBILITY = {"cd": 0.1, "dola": 0.1, "end": 0.01, "scmoe": 0.1}


def array(tensor):
    return tensor.double().cpu().numpy()


@dataclass
class Step:
    """The distribution of the next token, and how it came about."""

    plain: np.ndarray
    logits: np.ndarray = None
    margin: float = math.inf  # how close its closest discrete choice was, relatively
    trace: dict = field(default_factory=dict)

    @property
    def logprobs(self):
        return log_softmax(self.logits)

    @property
    def uncertainty(self):
        return entropy(softmax(self.plain)) / math.log(len(self.plain))

    def note(self, a, b):
        """Record that a choice hung on comparing `a` with `b`."""
        gaps = np.abs(a - b) / np.maximum(np.maximum(np.abs(a), np.abs(b)), 1e-30)
        self.margin = min(self.margin, np.min(gaps, initial=math.inf))


class Reference:
    def __init__(self, model, amateur=None):
        self.model = ReferenceModel(model)
        self.amateur = amateur and ReferenceModel(amateur)
        self._turn = threading.Lock()  # a run hangs hooks on the model, so threads take turns

    def steps(self, tokens, options=None, first=0, allowed=None):
        """A `Step` for what follows each position from `first` on."""
        with self._turn:
            return self._steps(tokens, DEFAULTS | (options or {}), first, allowed)

    def _steps(self, tokens, options, first, allowed):
        main = self.model.run(tokens)
        weak = None
        if options["decoding"] == "scmoe":
            weak = self.model.run(tokens, rank=options["scmoe_rank"])
        elif options["decoding"] == "cd":
            weak = self.amateur.run(tokens)

        steps = []
        for t in range(first, len(tokens)):
            step = Step(array(main.logits[t]))
            if options["decoding"] == "eaacd":
                attention = array(main.attention[t, : t + 1])
                shadow = partial(self._shadow_residual, tokens[: t + 1], options["eaacd_shadow"])
                self.eaacd(step, main.residual[t], attention, shadow, options)
            elif options["decoding"] == "cad":
                self._cad(step, tokens[: t + 1], options)
            else:
                early = [array(self.model.head(stream[t])) for stream in main.streams]
                self._baseline(step, early, weak and array(weak.logits[t]), options)
            _cut_off(step, options, allowed)
            steps.append(step)
        return steps

    def eaacd(self, step, residual, attention, shadow, options):
        """`shadow` maps masked positions to the residual stream of the run that hides them."""
        logits, gates, routed = self.model.experts(residual)
        logits, gates = array(logits), array(gates)
        used = routed if options["eaacd_experts"] == "routed" else list(range(len(gates)))
        (high, *lows), scores = _groups(step, logits, gates, used, options)

        weights = gates[high] / (gates[high].sum() if options["eaacd_gates"] == "group" else 1)
        high_logits = weights @ logits[high]

        masked, shadowed = [], logits
        if options["eaacd_shadow"] != "none":
            masked = _mask(step, attention, self.model.windows[-1], options)
        if masked:
            shadowed = array(self.model.experts(shadow(masked))[0])

        centroids = np.array([shadowed[low].mean(0) for low in lows])
        log_high = log_softmax(logits[high].mean(0))
        penalties = (np.exp(log_high) * (log_high - log_softmax(centroids, -1))).sum(-1)
        low_logits = np.average(centroids, 0, penalties if penalties.sum() > 0 else None)

        weight = step.uncertainty * (step.uncertainty >= options["eaacd_min_lambda"])
        step.logits = (1 - weight) * step.plain + weight * (high_logits - low_logits)
        if options["eaacd_flatten"] == "off":
            step.logits /= max(1 - weight, 0.01)
        step.trace = {
            "high_group": high,
            "low_groups": lows,
            "reliability": scores,
            "penalties": penalties.tolist(),
            "masked_positions": masked,
        }

    def _shadow(self, tokens, kind, masked):
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool)
        # Under `query` the earlier tokens run as they did; only the last one's view is narrowed.
        visible[slice(None) if kind == "reencode" else -1, masked] = False
        return self.model.run(tokens, visible=visible.fill_diagonal_(True))

    def _shadow_residual(self, tokens, kind, masked):
        return self._shadow(tokens, kind, masked).residual[-1]

    def _cad(self, step, tokens, options):
        edges = options["passage_tokens"]
        marked = {i for span in zip(edges[::2], edges[1::2], strict=True) for i in range(*span)}
        masked = [i for i in range(1, len(tokens) - 1) if i in marked]
        z, blind = step.plain, array(self._shadow(tokens, options["cad_shadow"], masked).logits[-1])
        alpha = options["cad_alpha"]
        if alpha == "adaptive":
            alpha = np.nan_to_num(jensenshannon(softmax(z), softmax(blind))) ** 2
        step.logits = z + alpha * (z - blind)
        step.trace = {"without_passage": log_softmax(blind)}

    def _baseline(self, step, early, weak, options):
        z, method, count = step.plain, options["decoding"], len(early)
        low = [j for j in range(0, count, 2) if j < count / 2]
        high = [j for j in range(0, count, 2) if j >= count / 2]
        if method == "plain":
            step.logits = z
        elif method == "temper":
            step.logits = (1 - step.uncertainty) * z
        elif method == "cd":
            step.logits = log_softmax(z) - log_softmax(weak / options["cd_temperature"])
        elif method == "scmoe":
            step.logits = (1 + options["scmoe_beta"]) * z - options["scmoe_beta"] * weak
        elif method == "end":
            across_layers = softmax(np.array([early[j] for j in high]), axis=0)
            step.logits = z - options["end_lambda"] * entropy(across_layers, axis=0)
        elif method == "dola":
            layers = low if options["dola_layers"] == "low" else high
            layers = [j for j in layers if j or not self.model.config.tie_word_embeddings]
            distances = np.array([jensenshannon(softmax(z), softmax(early[j])) for j in layers])
            step.note(np.sort(distances)[:-1], distances.max())
            step.logits = log_softmax(z) - log_softmax(early[layers[distances.argmax()]])


def _groups(step, logits, gates, used, options):
    """The groups, high first and then by lowest expert, with their T."""
    count, mode = len(used), options["eaacd_reliability"]
    if mode == "router":
        ranked = sorted(used, key=lambda expert: -gates[expert])
        half = math.ceil(count / 2)
        step.note(gates[ranked[half - 1]], gates[ranked[half]])
        return [sorted(ranked[:half]), sorted(ranked[half:])], [0, 0]

    m = min(options["eaacd_groups"], count)
    tree = linkage(logits[used], method="average", metric="cosine")
    labels = cut_tree(tree, n_clusters=m)[:, 0] if m < count else np.arange(count)
    if m < count:
        step.note(tree[count - m - 1, 2], tree[count - m, 2])
    members = sorted(np.flatnonzero(labels == label).tolist() for label in set(labels))

    entropies = entropy(softmax(logits[used], -1), axis=-1)
    norms = np.linalg.norm(logits[used], axis=-1)
    alpha = entropies.std() / (entropies.std() + norms.std())
    confidence = alpha * (entropies.max() - entropies) / entropies.max()
    confidence += (1 - alpha) * norms / norms.max()
    scores = np.zeros(m)
    if mode != "consistency":
        scores += [confidence[group].mean() for group in members]
    if mode != "confidence":
        scores += [len(group) / (count * m) for group in members]
    best = int(scores.argmax())
    if mode != "consistency":  # whose ties are exact, and go to the lowest expert
        step.note(np.delete(scores, best), scores[best])
    order = [best, *(j for j in range(m) if j != best)]
    return [[used[i] for i in members[j]] for j in order], scores[order].tolist()


def _mask(step, attention, window, options):
    t = len(attention) - 1
    first = max(1, t - window + 1)
    if t <= first:
        return []
    limit = options["eaacd_threshold"]
    if limit is None:
        limit = options["eaacd_beta"] * attention[first:].mean()
    step.note(attention[first:t], limit)
    return [i for i in range(first, t) if attention[i] > limit]


def _cut_off(step, options, allowed):
    cutoff = options.get("plausibility", PLAUSIBILITY.get(options["decoding"], 0))
    if cutoff:
        p = softmax(step.plain)
        limit = cutoff * (p if allowed is None else p[allowed]).max()
        step.note(p[p != limit], limit)
        step.logits = np.where(
            p >= limit, step.logits, step.plain if options["decoding"] == "end" else -np.inf
        )
