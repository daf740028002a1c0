"""PyTorch: TorchScript, `model.py`, `torch.export` programs and AOTInductor packages."""
