"""What a reviewer would find in a data set: duplicates, wrong labels and overlap."""
