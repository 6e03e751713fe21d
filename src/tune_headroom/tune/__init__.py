"""The way into Ray Tune."""
