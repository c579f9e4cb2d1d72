"""The fastest DAMRO that we can write over transformers' models without rewriting them.

The vision tower runs once per image, prefill needs no mask and so uses flash attention, pictures are prepared in the
background, and decoding is batched over a static cache with no wait on the host. On a GPU the step is one compiled
CUDA graph, so a batch keeps its shape and runs until its longest answer ends.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from math import ceil

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from benchmarks.inputs import Job
from benchmarks.released import Rule, decode, positions_of
from convert.inputs import Tiles
from convert.reference import Branch, Encoded, Reference

PREFILL_TOKENS = {"cuda": 16384, "cpu": 2048}
CPU_CACHE_BYTES = 3 << 30
MAX_BATCH = 256
# No picture in the benchmarks is larger.
COCO_SIDE = 640


class Lane:
    """Rows that decode together: a static key-value cache whose rows are prefilled apart, padded on the right."""

    def __init__(self, reference: Reference, rows: int, capacity: int) -> None:
        config, device = reference.decoder.config, reference.device
        shape = (rows, config.num_key_value_heads, capacity, reference.decoder.layers[0].self_attn.head_dim)
        self.reference, self.rows, self.capacity = reference, rows, capacity
        self.keys, self.values = (
            [torch.zeros(shape, dtype=reference.dtype, device=device) for _ in reference.decoder.layers] for _ in "kv"
        )
        self.filled = torch.zeros((rows, 1, 1, capacity), dtype=torch.bool, device=device)
        self.positions = torch.zeros((rows, 1), dtype=torch.long, device=device)
        self.cursor = torch.zeros(1, dtype=torch.long, device=device)
        # A CUDA graph may change only tensors that it knows will stay in place.
        for tensor in (*self.keys, *self.values, self.filled, self.positions, self.cursor):
            torch._dynamo.mark_static_address(tensor)

    def restart(self, cursor: int) -> None:
        self.filled.zero_()
        self.positions.zero_()
        self.cursor.fill_(cursor)

    def prefill(self, row: int, branches: Sequence[Branch], shared: int = 0) -> Tensor:
        """Fill the rows from `row` on and return their last states. The first `shared` positions are computed once."""
        sequences = [branch.embeddings for branch in branches]
        cache, rows = DynamicCache(), slice(row, row + len(sequences))
        if shared:
            decode(self.reference, sequences[0][None, :shared], cache, None, positions_of(branches[:1], 0, shared))
            cache.batch_repeat_interleave(len(sequences))
        rest = pad_sequence([each[shared:] for each in sequences], batch_first=True)
        states = decode(self.reference, rest, cache, None, positions_of(branches, shared))
        for layer, keys, values in zip(cache.layers, self.keys, self.values, strict=True):
            keys[rows, :, : layer.keys.shape[2]] = layer.keys
            values[rows, :, : layer.keys.shape[2]] = layer.values
        for index, branch in enumerate(branches, row):
            self.filled[index, :, :, : len(branch.embeddings)] = True
            self.positions[index] = branch.next_position
        return torch.stack([each[len(sequence) - shared - 1] for each, sequence in zip(states, sequences, strict=True)])

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """What transformers' attention asks of a cache."""
        return self.keys[layer].index_copy_(2, self.cursor, keys), self.values[layer].index_copy_(
            2, self.cursor, values
        )

    def step(self, embeddings: Tensor) -> Tensor:
        self.filled.index_fill_(3, self.cursor, True)
        states = decode(self.reference, embeddings, self, self.filled, self.positions)[:, 0]
        self.positions.add_(1)
        self.cursor.add_(1)
        return states


class Tuned:
    """With `reuse`, equal questions are answered once and an image's questions copy one prefilled prefix."""

    def __init__(self, reference: Reference, rule: Rule, *, reuse: bool = False, batch_size: int | None = None) -> None:
        self.reference, self.rule, self.reuse, self.batch_size = reference, rule, reuse, batch_size
        self.lanes: list[Lane] = []
        self.seen: dict[str, Encoded] = {}
        config = reference.decoder.config
        self.token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads
        self.token_bytes *= reference.decoder.layers[0].self_attn.head_dim * reference.dtype.itemsize
        self.weight_bytes = sum(weight.nbytes for weight in reference.decoder.layers.parameters())
        self.cache_bytes = CPU_CACHE_BYTES
        self.step = self.step_lanes
        if reference.kind.startswith("llava") and reference.config.vision_feature_layer == -2:
            del reference.vision_layers[-1]
            reference.config.vision_feature_layer = -1
        if reference.device.type == "cuda":
            # The rest is for one prefill's own cache and activations.
            self.cache_bytes = int(0.6 * torch.cuda.mem_get_info()[0])
            self.step = torch.compile(self.step_lanes, mode="reduce-overhead", fullgraph=True, dynamic=False)
            for layer in reference.decoder.layers:
                for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.mlp):
                    part.compile(dynamic=True)

    def answer(self, job: Job) -> list[list[int]]:
        asked = list(zip(job.requests, job.lengths, strict=True))
        todo = list(dict.fromkeys(asked)) if self.reuse else asked
        self.seen = {}
        answers: list[list[int]] = []
        with ThreadPoolExecutor(4) as pool:
            size = self.choose_batch_size(job, len(todo))
            batches = [todo[start : start + size] for start in range(0, len(todo), size)]

            def prepare(index: int) -> Iterator[tuple[str, Tiles]]:
                images = dict.fromkeys(image for batch in batches[index : index + 1] for (image, _), _ in batch)
                return pool.map(lambda image: (image, self.reference.inputs.tiles(image)), images)

            upcoming = prepare(0)
            for index, batch in enumerate(batches):
                self.encode(dict(upcoming))
                upcoming = prepare(index + 1)
                requests, lengths = zip(*batch, strict=True)
                rows = self.generate(requests, max(lengths), size, max(job.lengths))
                answers += [row[:length] for row, length in zip(rows, lengths, strict=False)]
        return list(map(dict(zip(todo, answers, strict=True)).__getitem__, asked)) if self.reuse else answers

    def choose_batch_size(self, job: Job, count: int) -> int:
        """Equal batches, as large as the cache's memory allows."""
        vision = self.reference.config.vision_config
        patches = (getattr(vision, "image_size", COCO_SIDE) // vision.patch_size) ** 2
        by_kind = {"llava": patches, "llava_next": 5.1 * patches, "qwen2_5_vl": patches / 4}
        image_tokens = by_kind.get(self.reference.kind, 64)
        fitting = self.cache_bytes // (self.token_bytes * (image_tokens + 2 * (96 + max(job.lengths))))
        return self.batch_size or ceil(count / ceil(count / max(1, min(fitting, MAX_BATCH))))

    def encode(self, pictures: dict[str, Tiles]) -> None:
        """Keep what the previous batch encoded of these pictures, and encode the rest together."""
        self.seen = {image: seen for image, seen in self.seen.items() if image in pictures}
        if new := [image for image in pictures if image not in self.seen]:
            self.seen |= zip(new, self.reference.encode_tiles([pictures[image] for image in new]), strict=True)

    def branches(self, requests: Sequence[tuple[str, str]]) -> list[list[Branch]]:
        """The full branches, and the negative ones."""
        reference = self.reference
        outliers = {image: seen.outliers(self.rule.outliers) for image, seen in self.seen.items()}
        if reference.kind != "instructblip":
            return [
                [reference.whole(self.seen[image], prompt) for image, prompt in requests],
                [reference.picked(self.seen[image], prompt, outliers[image]) for image, prompt in requests],
            ]
        text = reference.inputs.qformer_tokenizer([prompt for _, prompt in requests], padding=True, return_tensors="pt")
        text = text.to(reference.device)
        whole = [self.seen[image].states for image, _ in requests]
        picked = [reference.picked_states(self.seen[image], outliers[image]) for image, _ in requests]
        ids = [reference.inputs.ids(prompt) for _, prompt in requests]
        queried = [reference.query(torch.cat(view), text.input_ids, text.attention_mask) for view in (whole, picked)]
        return [[reference.splice(each, [run]) for each, run in zip(ids, runs, strict=True)] for runs in queried]

    def arrange(self, rows: int, longest: list[int], room: int) -> None:
        """One lane for both branches, unless reading the negative one's padding costs more than the weights again."""
        joint = rows * (longest[0] - longest[1]) * self.token_bytes < self.weight_bytes
        wanted = [(2 * rows, max(longest))] if joint else [(rows, length) for length in longest]
        # Growing means compiling again, so lanes stay while they are large enough.
        if [lane.rows for lane in self.lanes] != [count for count, _ in wanted] or any(
            lane.capacity < length + room for lane, (_, length) in zip(self.lanes, wanted, strict=True)
        ):
            self.lanes.clear()
            self.lanes += [Lane(self.reference, count, 16 * ceil((length + room + 8) / 16)) for count, length in wanted]
        for lane, (_, length) in zip(self.lanes, wanted, strict=True):
            lane.restart(length)

    def prefill(self, lane: Lane, row: int, images: list[str], branches: list[Branch]) -> Tensor:
        shares = self.reuse and self.reference.kind != "instructblip" and len(set(images)) < len(images)
        size = max(1, PREFILL_TOKENS[self.reference.device.type] // len(branches[0].embeddings))
        states = []
        for _, indices in groupby(range(len(images)), images.__getitem__ if shares else lambda index: index // size):
            group = [branches[index] for index in indices]
            shared = common_length([branch.embeddings for branch in group]) if shares else 0
            states.append(lane.prefill(row, group, shared))
            row += len(group)
        return torch.cat(states)

    def step_lanes(self, tokens: Tensor) -> Tensor:
        embeddings = self.reference.decoder.embed_tokens(tokens.repeat(2))[:, None].chunk(len(self.lanes))
        return self.reference.head(torch.cat([lane.step(embeddings[index]) for index, lane in enumerate(self.lanes)]))

    def generate(self, requests: Sequence[tuple[str, str]], steps: int, rows: int, room: int) -> list[list[int]]:
        views = self.branches(requests)
        self.arrange(rows, [max(len(branch.embeddings) for branch in view) for view in views], room)
        images = [image for image, _ in requests]
        places = [(self.lanes[0], 0), (self.lanes[-1], self.lanes[-1].rows - rows)]
        states = [self.prefill(*place, images, view) for place, view in zip(places, views, strict=True)]
        first = self.rule.choose(*self.reference.head(torch.cat(states)).chunk(2))
        tokens = [torch.nn.functional.pad(first, (0, rows - len(first)))]
        for _ in range(steps - 1):
            torch.compiler.cudagraph_mark_step_begin()
            tokens.append(self.rule.choose(*self.step(tokens[-1]).chunk(2)))
        return torch.stack(tokens, 1).tolist()


def common_length(sequences: list[Tensor]) -> int:
    """How many leading positions are the same in all, leaving each at least one of its own."""
    stacked = torch.stack([sequence[: min(map(len, sequences)) - 1] for sequence in sequences])
    return int((stacked == stacked[0]).all(2).all(0).cumprod(0).sum())
