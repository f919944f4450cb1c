"""What users asked for, validated and frozen. Pure data."""
