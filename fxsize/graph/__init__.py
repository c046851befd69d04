"""The forward pass as a torch.fx graph: tracers, shapes, liveness and FLOPs."""
