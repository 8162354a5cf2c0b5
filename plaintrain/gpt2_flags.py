from __future__ import annotations

from typing import TYPE_CHECKING

from plaintrain.cli import boolean, positive

if TYPE_CHECKING:
    import dist


def add_graphcore_flags(parser: dist.Parser) -> None:
    parser.hidden("--checkpoint-input-dir")
    parser.hidden("--enable-sequence-serialized", type=boolean, default=None)
    parser.hidden("--embedding-serialization-factor", type=positive)
    parser.switch("--async-dataloader", false={"num_workers": 0})
    parser.switch("--remap-logit", true="it places logits on an IPU's tiles, and other devices have none")
    parser.refuse("--matmul-proportion", "it shares out an IPU's on-chip memory, and other devices have none")
