"""What every command that reads images shares: preprocessing, inputs and the Dask cluster."""
