"""Rules that follow gradients, and the attacks made of them."""
