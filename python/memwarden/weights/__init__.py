"""Loading safetensors checkpoints within a memory budget."""

from memwarden.weights._into import LoadReport, load_into
from memwarden.weights._stream import load_weights

__all__ = ["LoadReport", "load_into", "load_weights"]
