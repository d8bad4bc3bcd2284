"""One trainer, and the objectives it minimises."""
