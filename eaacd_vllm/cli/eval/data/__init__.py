"""Files become items, which are checked for cues that leak the answer, and sampled."""
