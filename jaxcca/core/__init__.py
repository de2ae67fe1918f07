"""What every layer uses: input checks, precision, progress, names and intervals."""
