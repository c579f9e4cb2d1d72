"""The programs that JAX compiles: prefill, the decoding loop and the cache."""
