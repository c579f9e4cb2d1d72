"""PAI, VISTA, DoLa, DeCo and ICD in PyTorch, with a whole pass over the text for every branch and token.

Each function gives the scores of the token that follows `tokens`.
"""

from contextlib import ExitStack

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convert.reference import contrast


def run(oracle, branch, tokens, mlp=None):
    """The last position's logits, and its input to each block and lastly to the final norm."""
    states = []

    def keep(module, args, kwargs):
        states.append((args[0] if args else kwargs["hidden_states"])[0, -1])

    with ExitStack() as hooks:
        for module in (*oracle.decoder.layers, oracle.decoder.norm):
            hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        for number, layer in enumerate(oracle.decoder.layers if mlp else ()):
            hooks.enter_context(layer.mlp.register_forward_hook(lambda module, args, out, n=number: mlp(out, n)))
        return oracle.logits(branch, tokens)[-1], torch.stack(states)


def cut(scores, full, beta):
    return scores.masked_fill(full.softmax(-1) < beta * full.softmax(-1).max(), -torch.inf)


class EditedScores(TorchFunctionMode):
    """Eager attention takes one softmax in each block."""

    def __init__(self, edit):
        super().__init__()
        self.edit, self.layer = edit, -1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.softmax:
            self.layer += 1
            args = (self.edit(args[0].clone(), self.layer), *args[1:])
        return function(*args, **(kwargs or {}))


def pai(oracle, whole, blind, tokens, *, alpha, gamma, beta, first_layer, last_layer, guidance):
    words = oracle.decoder.embed_tokens.weight
    if oracle.kind == "llava_next":
        words = torch.cat([words, oracle.model.model.image_newline[None]])
    image = (~(whole.embeddings[:, None] == words).all(-1).any(-1)).nonzero()[:, 0]
    first_row = len(whole.embeddings) - (not guidance)

    def edit(scores, layer):
        if first_layer <= layer <= last_layer:
            scores[:, :, first_row:, image] += alpha * scores[:, :, first_row:, image].abs()
        return scores

    with EditedScores(edit):
        full = oracle.logits(whole, tokens)[-1]
    if not guidance:
        return full
    without = oracle.logits(blind, tokens)[-1]
    return cut(gamma * full.log_softmax(-1) - (gamma - 1) * without.log_softmax(-1), full, beta)


def vista(oracle, whole, blind, tokens, *, strength, mix, first_layer, last_layer):
    vectors = (run(oracle, whole, ())[1] - run(oracle, blind, ())[1])[1:]

    def steer(output, layer):
        gain = 1 + (-functional.cosine_similarity(output, vectors[layer], dim=-1)).clamp(min=0)[..., None]
        turned = functional.normalize(output, dim=-1) + strength * gain * functional.normalize(vectors[layer], dim=-1)
        return output.norm(dim=-1, keepdim=True) * functional.normalize(turned, dim=-1)

    full, states = run(oracle, whole, tokens, steer)
    return (1 - mix) * full + mix * oracle.head(states[first_layer : last_layer + 1]).mean(0)


def dola(oracle, whole, blind, tokens, *, layers, beta):
    full, states = run(oracle, whole, tokens)
    final = full.log_softmax(-1)

    def divergence(early):
        mixture = (final.exp() + early.exp()) / 2
        return sum(functional.kl_div(each, mixture, reduction="sum") for each in (final, early))

    return cut(final - max(oracle.head(states[list(layers)]).log_softmax(-1), key=divergence), full, beta)


def deco(oracle, whole, blind, tokens, *, alpha, candidates, mass, first_layer, last_layer):
    full, states = run(oracle, whole, tokens)
    kept = []
    for token in full.argsort(descending=True)[:candidates].tolist():
        if full.softmax(-1)[kept].sum() < mass:
            kept.append(token)
    early = oracle.head(oracle.decoder.norm(states[first_layer : last_layer + 1]))
    anchor = max(early, key=lambda logits: logits.softmax(-1)[kept].max())
    scores = torch.full_like(full, -torch.inf)
    scores[kept] = (full + alpha * anchor.softmax(-1)[kept].max() * anchor)[kept]
    return scores


def icd(oracle, whole, disturbed, tokens, *, alpha, beta, **wording):
    return contrast(alpha, beta)(oracle.logits(whole, tokens)[-1], oracle.logits(disturbed, tokens)[-1], 0)
