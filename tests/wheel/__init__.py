"""The two halves of scripts/check-wheel."""
