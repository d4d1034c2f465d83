"""Read, label, tokenize and split datasets. This package does not import torch."""
