"""Load word vectors from a file or a model, and run similarity queries on them."""
