"""train_cogvideox.py's own plumbing: its flags, files, clips and caches, and the frozen VAE and T5."""
