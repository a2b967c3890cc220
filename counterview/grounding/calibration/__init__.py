"""Per-model calibration, estimated from synthetic images and cached on disk."""
