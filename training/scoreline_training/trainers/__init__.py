"""The training loop, and the trainers, datasets and layers that recipes share."""
