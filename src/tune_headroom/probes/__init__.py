"""Readings of host and GPU memory. Probes decide nothing and import no Ray."""
