"""What a layer sweep alone needs: its rows, resuming, screening, workers and its summary."""
