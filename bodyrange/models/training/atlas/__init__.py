"""Atlas training. Only the ``fitting`` module requires PyTorch."""
