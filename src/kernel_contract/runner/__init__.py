"""What runs beside the candidate. It reports facts, and holds nothing worth stealing."""
