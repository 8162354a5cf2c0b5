"""How much work SmolVLM's samples are: for balancing ranks, for MFU, and for planning."""

import math
from collections.abc import Sequence

import numpy as np

from plaintrain.cli import Args
from plaintrain.vlm.files import decoder_config, tower_config
from plaintrain.vlm.samples import Packs, Sample, Samples


class Flops:
    """Counts matmuls and attention, in the decoder and in the tower if that is tuned."""

    def __init__(self, config: dict, adapted: bool, tower_is_tuned: bool) -> None:
        self.tower = tower_config(config)
        self.decoder = decoder_config(config)
        self.per_weight = 4 if adapted else 6  # frozen weights need no gradient
        self.tower_is_tuned = tower_is_tuned

    def of_sizes(self, tokens: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """For each sample, forward and backward."""
        decoder = self.decoder
        tokens = tokens.astype(float)
        attention = (decoder.num_attention_heads + decoder.num_key_value_heads) * 2 * decoder.head_dim
        per_channel = self.per_weight * (attention + 3 * decoder.intermediate_size) + 12 * tokens
        per_token = decoder.num_hidden_layers * decoder.hidden_size * per_channel
        per_tile = self.of_tile(self.per_weight, per_pair=12) if self.tower_is_tuned else 0.0
        return tokens * per_token + tiles * per_tile

    def of_tile(self, per_weight: int, per_pair: int) -> float:
        tower = self.tower
        patches = (tower.image_size // tower.patch_size) ** 2
        weights = 4 * tower.hidden_size + 2 * tower.intermediate_size
        per_patch = tower.hidden_size * (per_weight * weights + per_pair * patches)
        return float(patches * tower.num_hidden_layers * per_patch)

    def of_samples(self, samples: Sequence[Sample]) -> float:
        tokens = np.array([len(sample.tokens) for sample in samples])
        tiles = np.array([sample.tiles for sample in samples])
        trained = sum(np.count_nonzero(sample.trained) for sample in samples)  # only these go through the head
        head = self.per_weight * self.decoder.vocab_size * self.decoder.hidden_size
        return float(self.of_sizes(tokens, tiles).sum() + trained * head)

    def of_packs(self, packs: Packs) -> np.ndarray:
        facts = packs.samples.facts
        return packs.totals(self.of_sizes(facts["tokens"], facts["tiles"]))

    def of_run(self, packs: Packs, count: float, is_cached: bool) -> float:
        """Over `count` packs. A frozen tower is often most of it, unless its features are cached."""
        facts = packs.samples.facts
        epochs = count / max(1, len(packs))
        total = self.of_sizes(facts["tokens"], facts["tiles"]).sum() * epochs
        if self.tower_is_tuned:
            return total
        looks = min(1, epochs) if is_cached else epochs
        return total + looks * facts["tiles"].sum() * self.of_tile(per_weight=2, per_pair=4)


def largest_batch(packs: Packs | None, tile_tokens: int, args: Args) -> tuple[int, int, int, int]:
    """(B, T, tiles, trained tokens). With no data, full sequences that are three quarters pictures."""
    B = args.batch_size
    if packs is None:
        T = args.max_seq_len if args.dynamic_batching else args.seq_len
        tiles = B * T * 3 // 4 // tile_tokens
        trained = B * T // 4
    else:
        longest = packs.totals(packs.samples.facts["tokens"]).argsort()[-B:]
        samples = [sample for number in longest for sample in packs[number]]
        facts = Samples.of(samples).facts
        T = math.ceil(facts["tokens"].sum() / B)
        tiles = int(facts["tiles"].sum())
        trained = sum(int((sample.trained > 0).sum()) for sample in samples)
    if args.stage == "grpo":
        B *= args.group_size
        T += args.max_new_tokens
        trained = B * args.max_new_tokens
    return B, T, tiles, trained
