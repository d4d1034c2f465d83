"""Tokenization and inference, from validated reviews to probabilities. Imports no SQL, Redis or click."""
