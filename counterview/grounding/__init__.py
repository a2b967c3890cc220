"""Visual grounding: yes/no probes, attention heatmaps and their calibration."""
