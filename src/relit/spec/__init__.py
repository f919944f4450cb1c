"""What users asked for, validated and frozen, and the words for telling them. Only `notices` does I/O."""
