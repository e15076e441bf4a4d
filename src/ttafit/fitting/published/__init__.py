"""OSATTA, OptTTA and SaGTTA. docs/published-methods.md lists the deviations from the papers."""
