"""Reading images, writing masks, and pairing files by name."""
