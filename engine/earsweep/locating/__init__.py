"""Find ears and eyes in photographs, and tell photographs from ear crops."""
