"""`blockscale bench`: our kernels beside their peers and the hardware limit, checked and timed in one run."""
