"""The only code that touches the private names of Ray and of the searchers that it wraps."""
