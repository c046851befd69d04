"""Drop-in replacements for other summary tools."""

from fxsize.compat import pytorch_model_summary, torchsummary

__all__ = ["pytorch_model_summary", "torchsummary"]
