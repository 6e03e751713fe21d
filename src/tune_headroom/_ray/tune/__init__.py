"""The driver's loop, run on Tune's controller."""
