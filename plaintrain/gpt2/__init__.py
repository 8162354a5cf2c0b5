"""train_gpt2.py's own plumbing: its flags, files, tokenizers, token formats and benchmarks."""
