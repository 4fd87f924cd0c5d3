"""Runs a function of tensors without eager torch's overhead: as compiled code on a CPU, and as a graph on CUDA."""
