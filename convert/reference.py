"""DAMRO in plain PyTorch over transformers' models. It shares no code with damro_jax, which is checked against it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import isqrt, log
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForImageTextToText

from convert.inputs import IMAGE, Inputs, Tiles

Combine = Callable[[Tensor, Tensor, int], Tensor]
"""Scores from the full branch's logits, the negative branch's, and the step, which starts at 1."""


def contrast(alpha: float, beta: float) -> Combine:
    def combine(full: Tensor, negative: Tensor, step: int) -> Tensor:
        floor = full.max(-1, keepdim=True).values + (log(beta) if beta else -torch.inf)
        return ((1 + alpha) * full - alpha * negative).masked_fill(full < floor, -torch.inf)

    return combine


@dataclass(frozen=True)
class Encoded:
    tiles: Tiles
    states: Tensor
    """[tiles, patches, width]: what the connector reads. InstructBLIP's start with CLS; LLaVA's leave it out."""
    saliency: Tensor
    """[grid * grid]: the scores that rank the whole-image tile's tokens. Their softmax is the attention map."""
    features: Tensor | None
    """[tiles, tokens, decoder width]. None for InstructBLIP, where they depend on the prompt."""
    deep: Tensor | None = None
    """[layers, tokens, decoder width]: what Qwen3-VL adds to the tokens after each of its first decoder layers."""

    def outliers(self, count: int) -> list[int]:
        return self.saliency.argsort(descending=True, stable=True)[:count].tolist()


class Branch(NamedTuple):
    """The decoder's input for one view of the picture."""

    embeddings: Tensor
    """[positions, width]"""
    image: slice
    """The positions of the whole-image tile's tokens, or of those that stand in for them."""
    positions: Tensor | None = None
    """[3, positions]: Qwen's time, row and column."""
    deepstack: tuple[Tensor, list[Tensor]] | None = None
    """Which positions hold image tokens, and `Encoded.deep` for them."""

    @property
    def next_position(self) -> int:
        return len(self.embeddings) if self.positions is None else int(self.positions.max()) + 1


class Generation(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    margins: list[float]
    """How far each token's score was ahead of the next best: a small one is a numerical tie."""


class Reference:
    """`source` is a folder or hub id. Pass `model` to use weights that are already in a transformers model,
    and `tower` for the CLIP folder of a checkpoint in LLaVA's original format.

    >>> reference = Reference(folder)
    >>> seen = reference.encode("photo.jpg")
    >>> full, negative = reference.whole(seen, prompt), reference.picked(seen, prompt, seen.outliers(10))
    >>> reference.generate(full, negative, contrast(alpha=2, beta=0.1), max_new_tokens=12)
    """

    def __init__(
        self,
        source: str | Path,
        dtype: Any = torch.float32,
        tiles: bool = True,
        pad: bool = False,
        released_indexing: bool = False,
        model: Any = None,
        tower: Path | None = None,
        max_pixels: int | None = None,
    ) -> None:
        folder = Path(source if Path(source).is_dir() else snapshot_download(str(source), allow_patterns="*.json"))
        if model is None:
            model = AutoModelForImageTextToText.from_pretrained(source, dtype=dtype, attn_implementation="eager")
        self.model, self.config = model.eval().requires_grad_(False), model.config
        self.kind = self.config.model_type
        self.released_indexing = released_indexing
        self.inputs = Inputs(folder, self.kind, tiles=tiles, pad=pad, tower=tower, max_pixels=max_pixels)
        self.tokenizer = self.inputs.tokenizer
        self.head = model.get_output_embeddings()
        if self.kind == "instructblip":
            self.tower, self.decoder = model.vision_model, model.language_model.model
        elif self.kind == "idefics3":
            self.tower, self.decoder = model.model.vision_model, model.model.text_model
        elif self.kind.startswith("qwen"):
            self.tower, self.decoder = model.model.visual, model.model.language_model
        else:
            self.tower, self.decoder = model.model.vision_tower, model.model.language_model
        self.vision_layers = next(part for part in self.tower.modules() if isinstance(part, torch.nn.ModuleList))
        self.dtype, self.device = self.head.weight.dtype, self.decoder.rotary_emb.inv_freq.device

    def encode(self, picture: Any, edit: Callable[[Tensor], Tensor] | None = None) -> Encoded:
        """Run the vision tower on a path or PIL image. `edit` changes the normalised [tiles, 3, H, W] pixels."""
        tiles = self.inputs.tiles(picture)
        if edit:
            tiles = replace(tiles, pixels=edit(tiles.pixels))
        return self.encode_tiles([tiles])[0]

    def encode_tiles(self, pictures: Sequence[Tiles]) -> list[Encoded]:
        """Several pictures in one batch."""
        pixels = torch.cat([tiles.pixels for tiles in pictures]).to(self.device, self.dtype)
        counts = [len(tiles.pixels) for tiles in pictures]
        index = {"instructblip": -2, "idefics3": -1}.get(self.kind) or self.config.vision_feature_layer
        # Hidden state 0 is the embeddings, so a positive index counts layers from 1.
        layer = self.vision_layers[index - 1 if index > 0 else index]
        kept: dict[str, Tensor] = {}
        with (
            layer.layer_norm1.register_forward_hook(lambda module, args, output: kept.update(normed=output)),
            layer.register_forward_hook(lambda module, args, output: kept.update(output=output)),
        ):
            final = self.tower(pixel_values=pixels).last_hidden_state
        states = kept["output"][:, 1:] if self.kind.startswith("llava") else final
        whole_tiles = torch.stack([normed[0] for normed in kept["normed"].split(counts)])
        features = [None] * len(counts) if self.kind == "instructblip" else self.project(states).split(counts)
        saliency = self.saliency(layer.self_attn, whole_tiles)
        return list(map(Encoded, pictures, states.split(counts), saliency, features))

    def saliency(self, attention: Any, normed: Tensor) -> Tensor:
        """[pictures, tokens], from the input of the layer that ranks them."""
        if self.kind.startswith("llava"):
            query, keys = attention.q_proj(normed[:, 0]), attention.k_proj(normed[:, 1:])
            return torch.einsum("bd,bkd->bk", query.float(), keys.float()) * query.shape[-1] ** -0.5
        if self.kind == "instructblip":
            queries, keys, _ = attention.qkv(normed).chunk(3, -1)
            queries = queries[:, :1]
        else:
            queries, keys = attention.q_proj(normed), attention.k_proj(normed)
        queries, keys = (x.float().unflatten(-1, (attention.num_heads, -1)) for x in (queries, keys))
        received = (torch.einsum("bqhd,bkhd->bhqk", queries, keys) * attention.scale).softmax(-1).mean((1, 2))
        if self.kind == "instructblip":
            return received[:, 1:].log()
        merged = self.config.scale_factor
        side = isqrt(received.shape[1]) // merged
        return received.reshape(-1, side, merged, side, merged).sum((2, 4)).flatten(1).log()

    def project(self, states: Tensor, prompt: str = "") -> Tensor:
        """[tiles, tokens, decoder width]. Only InstructBLIP reads the prompt."""
        if self.kind == "instructblip":
            return self.query(states, self.inputs.qformer_ids(prompt)[None].to(self.device))
        inner = self.model.model
        return inner.connector(states) if self.kind == "idefics3" else inner.multi_modal_projector(states)

    def query(self, states: Tensor, ids: Tensor, present: Tensor | None = None) -> Tensor:
        """The Q-Former over a batch. `present` is 0 where `ids` is padding."""
        queries = self.model.query_tokens.expand(len(states), -1, -1)
        present = torch.ones_like(ids) if present is None else present
        output = self.model.qformer(
            input_ids=ids,
            attention_mask=torch.nn.functional.pad(present, (queries.shape[1], 0), value=1),
            query_embeds=queries,
            encoder_hidden_states=states,
        )
        return self.model.language_projection(output[0][:, : queries.shape[1]].to(self.dtype))

    def whole(self, seen: Encoded, prompt: str) -> Branch:
        """Every image token."""
        features = self.project(seen.states, prompt) if seen.features is None else seen.features
        if self.kind == "idefics3":
            return self.splice(self.inputs.ids(prompt, seen.tiles.grid), list(features.roll(-1, 0)))
        if self.kind != "llava_next":
            return self.splice(self.inputs.ids(prompt), [features[0]])
        inner = self.model.model
        packed, _ = inner.pack_image_features([features], [seen.tiles.size], "default", inner.image_newline)
        return self.splice(self.inputs.ids(prompt), packed, features.shape[1])

    def picked(self, seen: Encoded, prompt: str, indices: Sequence[int]) -> Branch:
        """Only these tokens of the whole-image tile, in this order."""
        if seen.features is None:
            tokens = self.project(self.picked_states(seen, indices), prompt)[0]
        else:
            tokens = seen.features[0, torch.as_tensor(indices)]
        if self.kind == "llava_next":
            tokens = torch.cat([tokens, self.model.model.image_newline[None]])
        return self.splice(self.inputs.ids(prompt), [tokens])

    def picked_states(self, seen: Encoded, indices: Sequence[int]) -> Tensor:
        """InstructBLIP's states start with CLS, which the released code forgets to step over."""
        return seen.states[:1, torch.as_tensor(indices) + (0 if self.released_indexing else 1)]

    def blind(self, prompt: str) -> Branch:
        """The (untiled) prompt with its image tokens removed."""
        return self.splice(self.inputs.ids(prompt), [self.embed([])])

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.decoder.embed_tokens(torch.tensor(ids, dtype=torch.long, device=self.device))

    def splice(self, ids: list[int], runs: list[Tensor], tile_length: int | None = None) -> Branch:
        """Put the runs of image tokens where `ids` has IMAGE. The last run starts with the whole-image tile."""
        marks = [at for at, token in enumerate(ids) if token == IMAGE]
        parts, done = [], 0
        for mark, run in zip(marks, runs, strict=True):
            parts += [self.embed(ids[done:mark]), run]
            done = mark + 1
        start = sum(map(len, parts[:-1]))
        image = slice(start, start + (tile_length or len(runs[-1])))
        return Branch(torch.cat([*parts, self.embed(ids[done:])]), image)

    def forward(self, branch: Branch, tokens: Sequence[int], **options: Any) -> Any:
        embeddings = torch.cat([branch.embeddings, self.embed(tokens)])
        return self.decoder(inputs_embeds=embeddings[None], use_cache=False, **options)

    def logits(self, branch: Branch, tokens: Sequence[int] = ()) -> Tensor:
        """[len(tokens) + 1, vocabulary], uncached: row i predicts tokens[i], and the last row what follows them."""
        return self.head(self.forward(branch, tokens).last_hidden_state[0, -len(tokens) - 1 :]).float()

    def attention(self, branch: Branch, tokens: Sequence[int], layer: int = -1) -> Tensor:
        """[len(tokens), image tokens]: the mean over heads at the position that produced each token."""
        weights = self.forward(branch, tokens[:-1], output_attentions=True).attentions[layer]
        return weights[0, :, -len(tokens) :, branch.image].float().mean(0)

    def generate(
        self, full: Branch, negative: Branch | None = None, combine: Combine | None = None, max_new_tokens: int = 12
    ) -> Generation:
        """Greedy, with a whole pass per branch and token. Without `combine`, plain decoding of `full`."""
        done = Generation([], [], [])
        for step in range(1, max_new_tokens + 1):
            scores = self.logits(full, done.token_ids)[-1]
            if combine:
                scores = combine(scores, self.logits(negative, done.token_ids)[-1] if negative else scores, step)
            best = scores.log_softmax(-1).topk(2)
            done.token_ids.append(int(best.indices[0]))
            done.logprobs.append(float(best.values[0]))
            done.margins.append(float(best.values[0] - best.values[1]))
            if done.token_ids[-1] in self.inputs.end_ids:
                break
        return done
