"""The HTTP API and the dashboard, which `scoreline serve` runs."""
