"""train_vlm.py's own plumbing: its flags, files, conversations, tiles and caches."""
