"""Back ends: one module per model runtime."""
