"""The reference for Qwen2.5-VL and Qwen3-VL, whose pictures keep their size and whose tokens have three positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convert.inputs import IMAGE, Tiles
from convert.reference import Branch, Encoded, Reference


class QwenReference(Reference):
    def flat_patches(self, tiles: Tiles) -> Tensor:
        """As the image processor gives them: block by block, each patch as (channel, time, y, x)."""
        vision = self.config.vision_config
        merge, patch = vision.spatial_merge_size, vision.patch_size
        blocks = tiles.pixels[0].reshape(3, tiles.grid[0], merge, patch, tiles.grid[1], merge, patch)
        patches = blocks.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, patch, patch)
        return patches.expand(-1, -1, vision.temporal_patch_size, -1, -1).flatten(1)

    def patch_grids(self, grids: Sequence[tuple[int, int]]) -> Tensor:
        merge = self.config.vision_config.spatial_merge_size
        return torch.tensor([[1, rows * merge, columns * merge] for rows, columns in grids], device=self.device)

    def row_by_row(self, values: Tensor, grid: tuple[int, int]) -> Tensor:
        """[tokens, patches of a token, ...] from the tower's own order, which for Qwen2.5-VL is window by window."""
        vision, (rows, columns) = self.config.vision_config, grid
        by_token = values.unflatten(0, (rows * columns, -1))
        if self.kind == "qwen3_vl":
            return by_token
        side = vision.window_size // vision.patch_size // vision.spatial_merge_size
        windows = torch.arange(rows)[:, None] // side * columns + torch.arange(columns) // side
        return by_token[windows.flatten().argsort(stable=True).argsort()]

    def encode_tiles(self, pictures: Sequence[Tiles]) -> list[Encoded]:
        patches = [self.flat_patches(tiles) for tiles in pictures]
        attention = self.vision_layers[max(getattr(self.tower, "fullatt_block_indexes", [-1]))].attn
        kept: dict[str, Any] = {}
        with (
            attention.register_forward_pre_hook(lambda module, args, keywords: kept.update(keywords), with_kwargs=True),
            attention.qkv.register_forward_hook(lambda module, args, output: kept.update(qkv=output)),
        ):
            grids = self.patch_grids([tiles.grid for tiles in pictures])
            output = self.tower(torch.cat(patches).to(self.device, self.dtype), grid_thw=grids)
        by_patch = (output.last_hidden_state, kept["qkv"], *kept["position_embeddings"])
        features = torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())])
        encoded = []
        for tiles, own, (states, qkv, cos, sin) in zip(
            pictures,
            features.split([tiles.grid[0] * tiles.grid[1] for tiles in pictures], dim=1),
            zip(*(each.split(list(map(len, patches))) for each in by_patch), strict=True),
            strict=True,
        ):
            saliency = self.row_by_row(self.attention_received(attention, qkv, cos, sin), tiles.grid).sum(1).log()
            states = self.row_by_row(states, tiles.grid).flatten(0, 1)
            encoded.append(Encoded(tiles, states[None], saliency, own[:1], own[1:]))
        return encoded

    @staticmethod
    def attention_received(attention: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[patches]: the mean over heads and queries."""
        both = qkv.float().unflatten(1, (3, attention.num_heads, -1))[:, :2].permute(2, 1, 0, 3)
        first, second = both.chunk(2, -1)
        rotated = both * cos + torch.cat([-second, first], -1) * sin
        by_head = [(queries @ keys.T * attention.scaling).softmax(-1).mean(0) for queries, keys in rotated]
        return torch.stack(by_head).mean(0)

    def project(self, states: Tensor, prompt: str = "") -> Tensor:
        return self.tower.merger(states[0])[None]

    def whole(self, seen: Encoded, prompt: str) -> Branch:
        return self.showing(self.inputs.ids(prompt), [seen], [None])

    def picked(self, seen: Encoded, prompt: str, indices: Sequence[int]) -> Branch:
        return self.showing(self.inputs.ids(prompt), [seen], [indices])

    def blind(self, prompt: str) -> Branch:
        return self.splice(self.inputs.ids(prompt), [self.embed([])])

    def showing(self, ids: list[int], pictures: Sequence[Encoded], chosen: Sequence[Sequence[int] | None]) -> Branch:
        """Each IMAGE in `ids` becomes a whole picture, or its `chosen` tokens as a picture of one row."""
        runs, grids = [], []
        for seen, indices in zip(pictures, chosen, strict=True):
            layers = torch.cat([seen.features, seen.deep])
            runs.append(layers if indices is None else layers[:, torch.as_tensor(indices)])
            grids.append(seen.tiles.grid if indices is None else (1, len(indices)))
        lengths = iter(run.shape[1] for run in runs)
        kinds = [kind for token in ids for kind in ([1] * next(lengths) if token == IMAGE else [0])]
        is_image = torch.tensor([kinds], device=self.device)
        positions, _ = self.model.model.get_rope_index(is_image, is_image, self.patch_grids(grids))
        deep = list(torch.cat(runs, dim=1)[1:])
        branch = self.splice(ids, [run[0] for run in runs])
        return branch._replace(positions=positions[:, 0], deepstack=(is_image[0].bool(), deep) if deep else None)

    def forward(self, branch: Branch, tokens: Sequence[int], **options: Any) -> Any:
        if branch.positions is not None:
            following = branch.next_position + torch.arange(len(tokens), device=self.device).expand(3, -1)
            options["position_ids"] = torch.cat([branch.positions, following], dim=1)[:, None]
        if branch.deepstack:
            is_image, options["deepstack_visual_embeds"] = branch.deepstack
            options["visual_pos_masks"] = torch.nn.functional.pad(is_image, (0, len(tokens)))[None]
        return super().forward(branch, tokens, **options)
