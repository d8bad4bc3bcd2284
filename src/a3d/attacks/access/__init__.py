"""How attacks get at a model: cheaply, and past whatever hides its gradients."""
