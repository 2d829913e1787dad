"""Starts the control plane: in one process with `up`, or one service at a time with `serve`."""
