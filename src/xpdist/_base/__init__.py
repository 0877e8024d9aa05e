"""What every layer uses: array libraries, options, memory and the cache."""
