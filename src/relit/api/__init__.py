"""What users hold: Compute, Image, fn, cls, and Kubetorch's spellings of them."""
