"""Compares programs on the CUDA driver alone and under `ebbpool run`.

Each program does one round for each line on its standard input, and prints the microseconds of one
step and a digest of its result. So the rounds of several processes can take turns on the GPU.
"""
