"""What users hand to a model: pictures, prompts and settings."""
