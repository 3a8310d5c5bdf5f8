"""Decides what each step computes. Plain integers: no tensors, sockets, threads or wall clock."""
