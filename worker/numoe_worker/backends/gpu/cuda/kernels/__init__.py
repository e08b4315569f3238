"""Triton kernels. Every size is a constant, and every count is read from the step table, so a graph can replay them.

Triton's interpreter runs them too, so they do without BF16 arithmetic, libdevice and autotuning.
"""
