"""A plain and a contrasted answer to one prompt, side by side, in a terminal or as a page."""
