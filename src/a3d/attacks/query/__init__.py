"""Rules that see scores only, and the attacks made of them."""
