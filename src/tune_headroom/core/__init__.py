"""Decisions with reasons. Nothing here imports Ray, psutil or NVML, or reads a clock."""
