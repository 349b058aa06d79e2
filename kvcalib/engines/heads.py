"""How attention heads split over tensor-parallel ranks, which is the same in every engine."""

from kvcalib.checkpoint.decoder import Decoder

from .refusal import LoadFailure


def splits_over(decoder: Decoder, tp: int) -> bool:
    """Ranks divide the query heads, and divide or replicate the KV heads."""
    kv_heads = decoder.num_kv_heads
    return decoder.num_heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)


def check_heads(decoder: Decoder, tp: int) -> None:
    heads, kv_heads = decoder.num_heads, decoder.num_kv_heads
    if heads % kv_heads:
        reason = f"{heads} query heads cannot share {kv_heads} KV heads"
        raise LoadFailure(reason, "Export the checkpoint again.")
    if not splits_over(decoder, tp):
        reason = f"{heads} query heads and {kv_heads} KV heads do not split over {tp} ranks"
        raise LoadFailure(reason, "Choose a --tp that divides the head counts.")
