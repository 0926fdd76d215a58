"""Repeated work, captured once and then replayed: as a CUDA graph, as compiled code, or by the recorder."""
