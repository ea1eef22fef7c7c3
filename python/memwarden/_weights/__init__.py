"""Loading safetensors checkpoints within a memory budget."""

from memwarden._weights.into import load_into
from memwarden._weights.stream import load_weights

__all__ = ["load_into", "load_weights"]
