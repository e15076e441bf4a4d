"""The fit of a policy for a classifier. docs/classification.md explains the method."""
