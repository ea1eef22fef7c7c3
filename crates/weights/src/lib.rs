//! A safetensors reader that keeps to a memory budget.
