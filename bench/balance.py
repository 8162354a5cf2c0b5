"""How evenly train_vlm.py loads 8 ranks on a skewed mix of pictures and videos. Costs are counted, not timed.

    python bench/balance.py

The lower bound on the heaviest rank is the mean load, or the heaviest sample if that is more.
"""

import numpy as np
from vlm import SMOLVLM_256M

import dist
from plaintrain.vlm.flops import Flops
from plaintrain.vlm.samples import FACTS

RANKS, BATCH = 8, 8  # as in SmolVLM2's own recipe, 8 samples a rank


def skewed_mix(count: int) -> np.ndarray:
    """A fifth text, half pictures of 1 to 17 tiles, and the rest videos of log-normal length up to 64 frames."""
    rng, facts = np.random.default_rng(0), np.zeros(count, FACTS)
    pictures, videos = rng.choice([1, 5, 10, 13, 17], count), rng.lognormal(3, 1, count).clip(1, 64).astype(int)
    facts["tiles"] = np.choose(rng.choice(3, count, p=[0.2, 0.5, 0.3]), [0 * pictures, pictures, videos])
    facts["tokens"] = 67 * facts["tiles"] + rng.lognormal(np.log(200), 0.8, count).clip(10, 2000)
    return facts


def heaviest_over_bound(steps: int) -> dict[str, np.ndarray]:
    """For each way of dealing, one ratio a step."""
    facts = skewed_mix(steps * RANKS * BATCH)
    costs = Flops(SMOLVLM_256M, adapted=False, tower_is_tuned=True).of_sizes(facts["tokens"], facts["tiles"])

    def ratio(samples: list[int], known: np.ndarray | None) -> float:
        loads = [costs[dist.shard_batch(samples, 1, dist.Mesh(rank, RANKS), known)[0]].sum() for rank in range(RANKS)]
        return max(loads) / max(costs[samples].sum() / RANKS, costs[samples].max())

    batches = np.arange(len(costs)).reshape(steps, -1).tolist()
    ways = {"balanced": costs, "dealt in turn": None}
    return {name: np.array([ratio(batch, known) for batch in batches]) for name, known in ways.items()}


if __name__ == "__main__":
    for name, ratios in heaviest_over_bound(steps=200).items():
        print(
            f"{name}: the heaviest rank is {ratios.mean() - 1:.1%} over the bound, and {ratios.max() - 1:.1%} at worst"
        )
